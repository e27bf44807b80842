"""Drafts a tree: a grower fills the pool, lookup adds branches, and the best nodes are kept."""

from typing import Protocol

import torch

from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.lookup.drafters import WithLookup
from vllm_accel.drafters.tree.pool import NodePool


class TreeGrower(Protocol):
    def grow(self, verified: VerifiedBatch, nodes: int) -> torch.Tensor:
        """Fill its pool for trees of `nodes` drafts. Returns the greedy chains [rows, k]."""


class TreeDrafter:
    def __init__(self, grower: TreeGrower, pool: NodePool, lookup: WithLookup | None) -> None:
        self._grower, self._pool, self._lookup = grower, pool, lookup
        # [max_num_reqs] With two sources, how many of each chain's drafts are the drafter's.
        self.num_from_drafter = None if lookup is None else lookup.num_from_drafter()

    def draft(self, verified: VerifiedBatch, nodes: int) -> torch.Tensor:
        """Store each request's tree. Returns its chain [rows, k], for a step that takes no tree."""
        pool = self._pool
        chains = self._grower.grow(verified, nodes)
        if self._lookup is not None:
            self._lookup.revise(verified, chains, pool.depth, pool.branches)
            pool.add_branches(len(chains))
        pool.select(verified.batch.idx_mapping)
        return chains
