"""Drafts a tree with an Eagle or MTP drafter: one pass for each level, over its likeliest nodes."""

import torch
from vllm.triton_utils import triton

from vllm_accel.backends.base import TreeMask
from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.attention import attending_by, layers_named
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.drafters.tree.storage import NODES
from vllm_accel.round.shape import RoundShape
from vllm_accel.worker.v2.spec_decode.speculator import AccelSpeculator


def level_width(shape: RoundShape) -> int:
    """How many of a level's nodes get children. All of them must fit one ancestor mask."""
    wanted = min(4 if shape.num_drafts < 16 else 8, shape.num_drafts)
    return min(wanted, int(NODES) // max(shape.draft_depth - 1, 1))


class EagleTreeDrafter:
    def __init__(self, speculator: AccelSpeculator, pool: NodePool) -> None:
        self._speculator, self._pool = speculator, pool
        self._layers = layers_named(speculator.vllm_config, speculator.attention_layer_names())
        rows, tokens = pool.rows, pool.rows * pool.half

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=speculator.device)

        # The inputs of a level's pass that the speculator has no buffer for.
        self._slot_mapping = zeros(tokens, dtype=torch.int64)
        self._idx_mapping = zeros(tokens, dtype=torch.int64)
        self._parent_tokens = zeros(tokens, dtype=torch.int64)
        self._seq_lens = zeros(rows)
        self._ancestors = zeros(rows, int(NODES), dtype=torch.int64)

    def draft(self, verified: VerifiedBatch, shape: RoundShape) -> torch.Tensor:
        speculator, rows, depth = self._speculator, shape.rows, shape.draft_depth
        candidates = speculator.first_candidates(verified)
        hidden_states = speculator.hidden_states[:rows].clone()
        last_positions = speculator.input_buffers.positions[:rows].clone()
        for level in range(depth):
            self._grow(shape, level, candidates, last_positions)
            if level + 1 < depth:
                candidates, hidden_states = self._run_level(verified, shape, level, hidden_states)

        chain = speculator.draft_tokens[:rows]
        pool = self._pool
        speculator.revise(chain, depth, verified.num_sampled, verified.num_wrong, pool.branches)
        pool.select(speculator.idx_mapping[:rows], with_branches=speculator.lookup is not None)
        return chain

    def _grow(
        self, shape: RoundShape, level: int, candidates: torch.Tensor, last_positions: torch.Tensor
    ) -> None:
        speculator, count = self._speculator, candidates.shape[1] // 2
        inputs, tables = speculator.input_buffers, speculator.block_tables
        group = speculator.only_cache_group()
        assert group is not None  # `support` has checked
        block_table = tables.block_tables[group].gpu
        kernels.grow_kernel[(shape.rows,)](
            *(*self._pool.tensors, candidates, speculator.draft_tokens, speculator.idx_mapping),
            *(last_positions, block_table, block_table.stride(0)),
            *(inputs.input_ids, inputs.positions, self._slot_mapping, self._idx_mapping),
            *(self._parent_tokens, self._seq_lens, self._ancestors),
            *(level, shape.draft_depth, len(candidates) // shape.rows, level_width(shape)),
            BLOCK_SIZE=tables.block_sizes[group],
            COUNT=count,
            PADDED_COUNT=triton.next_power_of_2(count),
            PADDED_WIDTH=self._pool.max_parents,
            HALF=self._pool.half,
            num_warps=1,
        )

    def _run_level(
        self, verified: VerifiedBatch, shape: RoundShape, level: int, hidden_states: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The candidates after each of the level's best nodes, and those nodes' hidden states."""
        speculator, width, step = self._speculator, level_width(shape), level + 1
        num_tokens = shape.rows * width
        parents = self._parent_tokens[:num_tokens]
        torch.index_select(hidden_states, 0, parents, out=speculator.hidden_states[:num_tokens])
        mask = TreeMask(
            seq_lens=self._seq_lens[: shape.rows],
            ancestors=self._ancestors[: shape.rows, : step * width],
            query_len=width,
            draft_step=step,
            chain_query_len=1,
            extra_keys=step * width - step,
        )
        slots = dict.fromkeys(speculator.attention_layer_names(), self._slot_mapping[:num_tokens])
        with attending_by(mask, self._layers, speculator.context.backend):
            return speculator.next_candidates(
                self._idx_mapping[:num_tokens], verified.attn_metadata, slots
            )
