"""Grows trees from drafters that need no pass for each level: DFlash, and lookup alone."""

from typing import Protocol

import torch
from vllm.triton_utils import triton

from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.lookup.drafters import LookupAlone
from vllm_accel.drafters.successors.branches import grow_around
from vllm_accel.drafters.successors.table import SuccessorTable
from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.pool import NodePool


class BlockDrafter(Protocol):
    draft_tokens: torch.Tensor  # [max_num_reqs, k]

    def block_candidates(self, verified: VerifiedBatch) -> torch.Tensor:
        """Draft a whole block. Returns (logit, token) pairs [rows, k, count, 2], best first."""


class BlockGrower:
    """DFlash guesses each position on its own, so all nodes of a level have the same candidates."""

    def __init__(self, drafter: BlockDrafter, pool: NodePool) -> None:
        self._drafter, self._pool = drafter, pool

    def grow(self, verified: VerifiedBatch, nodes: int) -> torch.Tensor:
        pool, candidates = self._pool, self._drafter.block_candidates(verified)
        rows, _, count, _ = candidates.shape
        chains = self._drafter.draft_tokens[:rows]
        for level in range(pool.depth):
            frontier = pool.max_parents if level else 1
            kernels.grow_block_kernel[(rows,)](
                pool.tokens,
                pool.parents,
                pool.scores,
                candidates,
                chains,
                level,
                pool.depth,
                frontier,
                COUNT=count,
                PADDED_COUNT=triton.next_power_of_2(count),
                PADDED_WIDTH=pool.max_parents,
                HALF=pool.half,
                num_warps=1,
            )
        return chains


class LookupGrower:
    """The best match is the chain. At each of its drafts, the best other match is a branch."""

    def __init__(self, lookup: LookupAlone, table: SuccessorTable | None, pool: NodePool) -> None:
        """With a `table`, each node's successors are branches too."""
        self._lookup, self._table, self._pool = lookup, table, pool

    def grow(self, verified: VerifiedBatch, nodes: int) -> torch.Tensor:
        pool = self._pool
        chains = self._lookup.draft(verified, pool.depth, pool.branches)
        if self._table is None:
            pool.tokens[: len(chains), :, 0].copy_(chains)
        else:
            grow_around(chains, verified.batch.idx_mapping, self._table, pool)
        pool.add_branches(len(chains))
        return chains
