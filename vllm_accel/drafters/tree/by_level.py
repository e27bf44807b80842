"""Grows a tree with an EAGLE or MTP drafter: one pass for each level, over its likeliest nodes."""

from typing import Any, Protocol

import torch
from vllm.triton_utils import triton

from vllm_accel.backends.base import TreeMask
from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.buffers import StepBuffers
from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.drafters.tree.storage import NODES


class StepDrafter(StepBuffers, Protocol):
    def first_candidates(self, verified: VerifiedBatch) -> torch.Tensor:
        """Run draft prefill. Returns (logit, token) pairs for each row's first draft."""

    def next_candidates(
        self,
        idx_mapping: torch.Tensor,
        attn_metadata: dict[str, Any],
        slot_mapping: torch.Tensor,
        mask: TreeMask,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the model on its input buffers. Returns each token's candidates and hidden state."""


def level_width(depth: int, nodes: int) -> int:
    """How many of a level's nodes get children. All of them must fit one ancestor mask."""
    wanted = min(4 if nodes < 16 else 8, nodes)
    return min(wanted, int(NODES) // max(depth - 1, 1))


class LevelGrower:
    def __init__(self, drafter: StepDrafter, cache_group: int, pool: NodePool) -> None:
        self._drafter, self._cache_group, self._pool = drafter, cache_group, pool
        rows, tokens = pool.rows, pool.rows * pool.half
        zeros = pool.tokens.new_zeros
        # The inputs of a level's pass that the drafter has no buffer for.
        self._slot_mapping = zeros(tokens, dtype=torch.int64)
        self._idx_mapping = zeros(tokens, dtype=torch.int64)
        self._parent_tokens = zeros(tokens, dtype=torch.int64)
        self._seq_lens = zeros(rows, dtype=torch.int32)
        self._ancestors = zeros(rows, int(NODES), dtype=torch.int64)

    def grow(self, verified: VerifiedBatch, nodes: int) -> torch.Tensor:
        drafter, rows, depth = self._drafter, verified.batch.num_reqs, self._pool.depth
        width = level_width(depth, nodes)
        candidates = drafter.first_candidates(verified)
        hidden_states = drafter.hidden_states[:rows].clone()
        last_positions = drafter.input_buffers.positions[:rows].clone()
        for level in range(depth):
            self._add_level(level, width, candidates, last_positions)
            if level + 1 < depth:
                candidates, hidden_states = self._run_level(verified, level, width, hidden_states)
        return drafter.draft_tokens[:rows]

    def _add_level(
        self, level: int, width: int, candidates: torch.Tensor, last_positions: torch.Tensor
    ) -> None:
        drafter, pool, tables = self._drafter, self._pool, self._drafter.block_tables
        rows, count = len(last_positions), candidates.shape[1] // 2
        frontier = len(candidates) // rows
        block_table = tables.block_tables[self._cache_group].gpu
        kernels.grow_kernel[(rows,)](
            pool.tokens,
            pool.parents,
            pool.scores,
            candidates,
            drafter.draft_tokens,
            drafter.idx_mapping,
            last_positions,
            block_table,
            block_table.stride(0),
            drafter.input_buffers.input_ids,
            drafter.input_buffers.positions,
            self._slot_mapping,
            self._idx_mapping,
            self._parent_tokens,
            self._seq_lens,
            self._ancestors,
            level,
            pool.depth,
            frontier,
            width,
            BLOCK_SIZE=tables.block_sizes[self._cache_group],
            COUNT=count,
            PADDED_COUNT=triton.next_power_of_2(count),
            PADDED_WIDTH=pool.max_parents,
            HALF=pool.half,
            num_warps=1,
        )

    def _run_level(
        self, verified: VerifiedBatch, level: int, width: int, hidden_states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The candidates after each of the level's best nodes, and those nodes' hidden states."""
        drafter, rows, step = self._drafter, verified.batch.num_reqs, level + 1
        num_tokens = rows * width
        parents = self._parent_tokens[:num_tokens]
        torch.index_select(hidden_states, 0, parents, out=drafter.hidden_states[:num_tokens])
        mask = TreeMask(
            seq_lens=self._seq_lens[:rows],
            ancestors=self._ancestors[:rows, : step * width],
            query_len=width,
            draft_step=step,
            chain_query_len=1,
            extra_keys=step * width - step,
        )
        return drafter.next_candidates(
            self._idx_mapping[:num_tokens],
            verified.attn_metadata,
            self._slot_mapping[:num_tokens],
            mask,
        )
