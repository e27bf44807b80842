"""The inputs stage: everything that the target's graph reads."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode, ModelConfig
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.backends.block_tables import split_blocks
from vllm_accel.round.batch import RoundBatch
from vllm_accel.round.buffers import RoundBuffers
from vllm_accel.round.kernels import load_inputs
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.trees import Trees


@dataclass(kw_only=True)
class InputStage:
    model_config: ModelConfig
    req_states: RequestState
    model_state: DefaultModelState
    block_tables: BlockTables
    attn_groups: list[list[AttentionGroup]]
    kv_cache_config: KVCacheConfig
    trees: Trees | None
    buffers: RoundBuffers
    needs_host_lengths: bool
    _input_batches: dict[RoundShape, InputBatch] = field(default_factory=dict, init=False)

    @property
    def is_captured(self) -> bool:
        """Attention metadata that is made of host values is built anew in each round.

        A hybrid's is captured even so: it takes some thirty kernels for each recurrent group.
        """
        return not self.needs_host_lengths or self.model_config.is_hybrid

    def input_batch(self, shape: RoundShape) -> InputBatch:
        return self._input_batches[shape.without_loras]

    def real_rows(self, batch: RoundBatch) -> InputBatch:
        """vLLM's description of the batch without its pad rows. Token tensors stay padded."""
        padded, num_reqs = self.input_batch(batch.shape), len(batch.req_ids)
        return replace(
            padded,
            req_ids=batch.req_ids,
            num_reqs=num_reqs,
            num_tokens=num_reqs * batch.shape.verify_len,
            idx_mapping=padded.idx_mapping[:num_reqs],
            idx_mapping_np=batch.idx_mapping,
            has_structured_output_reqs=batch.has_grammar,
        )

    def reset_to_padding(self, shape: RoundShape) -> None:
        """Make vLLM's buffers describe `shape`, with the null block in every block table."""
        # Kernels that size their work by the host's bound must be ready for any length.
        bound = shape.verify_len if self.needs_host_lengths else self.model_config.max_model_len
        self._input_batches[shape.without_loras] = self.buffers.input_batch(shape, bound)
        self.block_tables.get_dummy_block_tables(shape.rows)
        self.block_tables.get_dummy_slot_mappings(shape.num_tokens)

    def gather_block_tables(self, batch: RoundBatch) -> None:
        self.block_tables.gather_block_tables(
            self.buffers.idx_mapping[: len(batch.req_ids)],
            batch.shape.rows,
            num_computed_tokens=self.req_states.num_computed_tokens.gpu,
        )

    def run(self, shape: RoundShape) -> tuple[dict[str, Any], torch.Tensor]:
        """Write all but the block tables. Returns the attention metadata and slot mappings."""
        batch, state, cache = self.input_batch(shape), self.model_state, self.kv_cache_config
        trees = self.trees.storage if self.trees and shape.is_tree else None
        load_inputs(batch, self.req_states, self.buffers, trees)
        block_tables = tuple(table[: shape.rows] for table in self.block_tables.input_block_tables)
        cache_positions = trees.cache_positions if trees else batch.positions
        slot_mappings = self.block_tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, cache_positions, shape.num_tokens
        )
        state.preprocess_state(batch, block_tables, cache, self.req_states.num_computed_tokens.gpu)
        self._prepare_multimodal_inputs(batch)
        if shape.is_tree:
            # Tree attention reads no metadata, and FlashInfer would plan a prompt's on the host.
            split_blocks(self.attn_groups, block_tables)
            return {}, slot_mappings
        attn_metadata = state.prepare_attn(
            batch, CUDAGraphMode.FULL, block_tables, slot_mappings, self.attn_groups, cache
        )
        return attn_metadata, slot_mappings

    def _prepare_multimodal_inputs(self, batch: InputBatch) -> None:
        """Past the prompt there is only text, so embeddings and M-RoPE positions are simple."""
        model, state = self.model_config, self.model_state
        if model.supports_multimodal_inputs or model.enable_prompt_embeds:
            state.dummy_inputs_embeds(batch.num_tokens, batch.input_ids)
        if (rope := state.rope_state) is not None:
            idx_mapping = self.buffers.readable_expanded_idx_mapping[: batch.num_tokens]
            positions = batch.positions + self.buffers.settings[rope.prefill_delta][idx_mapping]
            rope.get_positions(batch.num_tokens).copy_(positions.masked_fill_(batch.is_padding, 0))
