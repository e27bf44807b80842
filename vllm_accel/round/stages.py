"""The work of a round's stages, as functions of a shape that a graph can capture."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.round.buffers import CHAIN_ACCEPTED, RoundBuffers
from vllm_accel.round.data_parallel import sync_state_of
from vllm_accel.round.kernels import load_inputs, pack_output, store_drafts
from vllm_accel.round.parts import RunnerParts
from vllm_accel.round.sampling import Sampling
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.trees import Trees
from vllm_accel.round.verify import Verifier

Work = Callable[[], object]


class Stages:
    """`inputs`, `verify` and `draft` each set up a batch of pad rows and return device work."""

    def __init__(self, parts: RunnerParts, buffers: RoundBuffers) -> None:
        self._parts, self._buffers = parts, buffers
        self.verifier = Verifier(parts, buffers)
        self._input_batches: dict[RoundShape, InputBatch] = {}

    def input_batch(self, shape: RoundShape) -> InputBatch:
        return self._input_batches[shape.without_loras]

    def reset_to_padding(self, shape: RoundShape) -> None:
        """Make vLLM's buffers describe `shape`, with the null block in every block table."""
        parts, shape = self._parts, shape.without_loras
        # Kernels that size their work by the host's bound must be ready for any length.
        bound = shape.verify_len if parts.host_lengths else parts.config.model_config.max_model_len
        self._input_batches[shape] = self._buffers.input_batch(shape, bound)
        parts.runner.prepare_dummy_attn(self._input_batches[shape])

    def inputs(self, shape: RoundShape) -> Work:
        self.reset_to_padding(shape)
        return partial(self.prepare_inputs, shape)

    def verify(self, shape: RoundShape, level: Sampling) -> Work:
        self.reset_to_padding(shape.chain)
        self.inputs(shape)()
        self._parts.runner.activate_dummy_loras(shape)
        return partial(self._verify, shape, level)

    def _verify(self, shape: RoundShape, level: Sampling) -> None:
        sampled, counts = self.verifier(shape, level)
        if trees := self._trees(shape):
            # From here on the batch is one of chains, each of which begins with the accepted path.
            hidden_states, aux_hidden_states = self._parts.target.outputs(shape.num_tokens)
            slot_mappings = self._parts.block_tables.slot_mappings
            trees.verifier.move_paths(shape, slot_mappings, aux_hidden_states or [hidden_states])
            self.prepare_inputs(shape.chain)
            chain_accepted = trees.storage.chain_accepted[: shape.rows]
            self._buffers.packed_output[: shape.rows, CHAIN_ACCEPTED].copy_(chain_accepted)
        self.commit(shape.chain, sampled, counts)

    def _trees(self, shape: RoundShape) -> Trees | None:
        return self._parts.trees if shape.is_tree else None

    def draft(self, shape: RoundShape) -> Work:
        """Drafts for a round of `shape`. What it follows is always a verified batch of chains."""
        self.reset_to_padding(shape.chain)
        # Draft prefill reads the target's metadata, which lives in the builders' own buffers.
        return partial(
            self._draft, shape, self._verified_batch(shape.chain, *self.prepare_inputs(shape.chain))
        )

    def prepare_inputs(self, shape: RoundShape) -> tuple[dict[str, Any], torch.Tensor]:
        """Write everything that the target's graph reads, except the block tables."""
        parts, batch = self._parts, self.input_batch(shape)
        state, tables, cache = parts.model_state, parts.block_tables, parts.kv_cache_config
        trees = self._trees(shape)
        load_inputs(batch, parts.req_states, self._buffers, trees.storage if trees else None)
        block_tables = tuple(table[: shape.rows] for table in tables.input_block_tables)
        cache_positions = trees.storage.cache_positions if trees else batch.positions
        slot_mappings = tables.compute_slot_mappings(
            batch.idx_mapping, batch.query_start_loc, cache_positions, shape.num_tokens
        )
        state.preprocess_state(batch, block_tables, cache, parts.req_states.num_computed_tokens.gpu)
        attn_metadata = state.prepare_attn(
            batch, CUDAGraphMode.FULL, block_tables, slot_mappings, parts.attn_groups, cache
        )
        self._prepare_multimodal_inputs(batch)
        return attn_metadata, slot_mappings

    def _prepare_multimodal_inputs(self, batch: InputBatch) -> None:
        """Past the prompt there is only text, so embeddings and M-RoPE positions are simple."""
        model, state = self._parts.config.model_config, self._parts.model_state
        if model.supports_multimodal_inputs or model.enable_prompt_embeds:
            state.dummy_inputs_embeds(batch.num_tokens, batch.input_ids)
        if (rope := state.rope_state) is not None:
            idx_mapping = self._buffers.readable_expanded_idx_mapping[: batch.num_tokens]
            positions = batch.positions + self._buffers.settings[rope.prefill_delta][idx_mapping]
            rope.get_positions(batch.num_tokens).copy_(positions.masked_fill_(batch.is_padding, 0))

    def commit(self, shape: RoundShape, sampled: torch.Tensor, counts: torch.Tensor) -> None:
        """Add the first `counts` tokens of each row to its request."""
        buffers, batch = self._buffers, self.input_batch(shape)
        pack_output(sampled, counts, buffers)
        self._parts.runner.postprocess_sampled(
            batch.idx_mapping,
            sampled,
            buffers.num_sampled[: shape.rows],
            buffers.num_rejected[: shape.rows],
            batch.query_start_loc,
        )

    def _verified_batch(
        self, shape: RoundShape, attn_metadata: dict[str, Any], slot_mappings: torch.Tensor
    ) -> VerifiedBatch:
        parts, buffers, states = self._parts, self._buffers, self._parts.sampler.sampling_states
        hidden_states, aux_hidden_states = parts.target.outputs(shape.num_tokens)
        return VerifiedBatch(
            batch=self.input_batch(shape),
            attn_metadata=attn_metadata,
            slot_mappings=build_slot_mappings_by_layer(slot_mappings, parts.kv_cache_config),
            hidden_states=parts.hidden_states_for_drafter(hidden_states),
            aux_hidden_states=aux_hidden_states,
            num_sampled=buffers.num_sampled[: shape.rows],
            num_rejected=buffers.num_rejected[: shape.rows],
            num_wrong=buffers.num_wrong[: shape.rows],
            last_sampled=parts.req_states.last_sampled_tokens,
            next_prefill_tokens=buffers.next_prefill_tokens,
            temperature=buffers.settings[states.temperature],
            seeds=buffers.settings[states.seeds],
            dp_sync_state=sync_state_of(shape, parts.config.parallel_config),
        )

    def _draft(self, shape: RoundShape, verified: VerifiedBatch) -> None:
        parts = self._parts
        assert parts.drafter is not None
        with parts.runner.draft_context():
            if trees := self._trees(shape):
                drafts = trees.drafter.draft(verified, shape.num_drafts)
            else:
                drafts = parts.drafter.draft(verified, shape.draft_depth)
        store_drafts(drafts, shape.draft_depth, verified.batch.idx_mapping, parts.req_states)
