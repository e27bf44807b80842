"""The work of a round's stages, as functions of a batch shape that a graph can capture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_accel.worker.v2.round.buffers import RoundBuffers
from vllm_accel.worker.v2.round.kernels import load_inputs, store_drafts
from vllm_accel.worker.v2.round.verify import Sampling, Verifier

Work = Callable[[], object]


class Stages:
    """Each public method does a stage's host-side set-up, and returns its device work."""

    def __init__(self, runner: GPUModelRunner, buffers: RoundBuffers) -> None:
        self._runner = runner
        self._buffers = buffers
        self._verifier = Verifier(runner, buffers)

    def inputs(self, batch: InputBatch) -> Work:
        return partial(self._prepare, batch)

    def verify(self, batch: InputBatch, sampling: Sampling) -> Work:
        self._prepare(batch)
        hidden_states = self._runner.cudagraph_manager.hidden_states[: batch.num_tokens]
        return partial(self._verifier, batch, hidden_states, sampling)

    def draft(self, batch: InputBatch) -> Work:
        # Draft prefill reads the target's metadata, which lives in the builders' own buffers.
        attn_metadata, slot_mappings = self._prepare(batch)
        slots_by_layer = build_slot_mappings_by_layer(slot_mappings, self._runner.kv_cache_config)
        return partial(self._propose, batch, attn_metadata, slots_by_layer)

    def _prepare(self, batch: InputBatch) -> tuple[dict[str, Any], torch.Tensor]:
        """Write everything that the target's graph reads, except the block tables."""
        runner = self._runner
        state, tables, cache = runner.model_state, runner.block_tables, runner.kv_cache_config
        load_inputs(batch, runner.req_states, self._buffers)
        block_tables = tuple(table[: batch.num_reqs] for table in tables.input_block_tables)
        slot_mappings = tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, batch.positions, batch.num_tokens
        )
        state.preprocess_state(
            batch, block_tables, cache, runner.req_states.num_computed_tokens.gpu
        )
        attn_metadata = state.prepare_attn(
            batch, CUDAGraphMode.FULL, block_tables, slot_mappings, runner.attn_groups, cache
        )
        if runner.uses_inputs_embeds:
            # Past the prompt there is only text, so this fills the buffer with the real thing.
            state.dummy_inputs_embeds(batch.num_tokens, batch.input_ids)
        if state.rope_state is not None:
            # Likewise every M-RoPE axis then holds the position plus the prompt's offset.
            deltas = self._buffers.rope_deltas[self._buffers.token_slots[: batch.num_tokens]]
            positions = (batch.positions + deltas).masked_fill_(batch.is_padding, 0)
            state.rope_state.get_positions(batch.num_tokens).copy_(positions)
        return attn_metadata, slot_mappings

    def _propose(
        self,
        batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
    ) -> None:
        runner, buffers, target = self._runner, self._buffers, self._runner.cudagraph_manager
        rows, tokens = batch.num_reqs, batch.num_tokens
        depth = tokens // rows - 1
        with runner.draft_context():
            drafts = runner.speculator.propose(
                batch,
                attn_metadata,
                slot_mappings,
                get_drafter_hidden_states(runner.model, target.hidden_states[:tokens]),
                [states[:tokens] for states in target.aux_hidden_states],
                buffers.num_sampled[:rows],
                buffers.num_rejected[:rows],
                runner.req_states.last_sampled_tokens,
                buffers.pad_tokens,
                buffers.temperature,
                buffers.seeds,
                num_speculative_tokens=depth,
                # Launch the drafter's kernels and not its graphs, which cannot be captured.
                is_profile=True,
            )
        store_drafts(drafts, depth, batch.idx_mapping, runner.req_states)
