"""Trees from drafters that need no pass for each level: DFlash, and lookup alone."""

import torch
from vllm.triton_utils import triton

from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.round.shape import RoundShape
from vllm_accel.worker.v2.spec_decode.block.speculator import AccelDFlashSpeculator
from vllm_accel.worker.v2.spec_decode.lookup import LookupSpeculator


class BlockTreeDrafter:
    """DFlash guesses each position on its own, so all nodes of a level have the same candidates."""

    def __init__(self, speculator: AccelDFlashSpeculator, pool: NodePool) -> None:
        self._speculator, self._pool = speculator, pool

    def draft(self, verified: VerifiedBatch, shape: RoundShape) -> torch.Tensor:
        speculator, pool, depth = self._speculator, self._pool, shape.draft_depth
        candidates = speculator.block_candidates(verified)  # [rows, depth, count, 2]
        count = candidates.shape[2]
        for level in range(depth):
            kernels.grow_block_kernel[(shape.rows,)](
                *(*pool.tensors, candidates, speculator.draft_tokens),
                *(level, depth, pool.max_parents if level else 1),
                COUNT=count,
                PADDED_COUNT=triton.next_power_of_2(count),
                PADDED_WIDTH=pool.max_parents,
                HALF=pool.half,
                num_warps=1,
            )
        batch = verified.batch
        chain = speculator.revise(
            batch, verified.num_sampled, verified.num_wrong, depth, pool.branches
        )
        pool.select(batch.idx_mapping, with_branches=speculator.lookup is not None)
        return chain


class LookupTreeDrafter:
    """The best match is the chain. At each of its drafts, the best other match is a branch."""

    def __init__(self, speculator: LookupSpeculator, pool: NodePool) -> None:
        self._speculator, self._pool = speculator, pool

    def draft(self, verified: VerifiedBatch, shape: RoundShape) -> torch.Tensor:
        chain = self._speculator.draft(verified, shape.draft_depth, self._pool.branches)
        self._pool.tensors[0][: shape.rows, :, 0].copy_(chain)
        self._pool.select(verified.batch.idx_mapping, with_branches=True)
        return chain
