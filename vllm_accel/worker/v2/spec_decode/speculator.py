"""vLLM's Eagle and MTP speculators, on our graph managers, with the lean drafter and lookup."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.compat import worker as worker_compat
from vllm_accel.compilation.manager import GraphContext, RoleGraphManager
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.base import (
    MultimodalInputs,
    VerifiedBatch,
    propose_without_graphs,
)
from vllm_accel.drafters.candidates import CandidateRecorder, top_pairs
from vllm_accel.drafters.lean.advance import advance
from vllm_accel.drafters.lean.drafter import LeanDrafter
from vllm_accel.drafters.lean.kernels import argmax_candidates
from vllm_accel.drafters.lean.lm_head import GreedyHead
from vllm_accel.drafters.lookup.branches import Branches
from vllm_accel.drafters.lookup.drafter import Lookup
from vllm_accel.drafters.lookup.inputs import Drafted
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.managers import EagleDecodeGraphManager, EaglePrefillGraphManager
from vllm_accel.worker.v2.spec_decode import prompt_steps
from vllm_accel.worker.v2.spec_decode.graph_modes import choose_graph_modes


class AccelSpeculator(TargetDependentARSpeculator):
    """Implements `Drafter`."""

    prefill_cudagraph_manager: EaglePrefillGraphManager
    decode_cudagraph_manager: EagleDecodeGraphManager

    def __init__(
        self,
        vllm_config: VllmConfig,
        device: torch.device,
        context: GraphContext,
        counters: StepCounters,
    ) -> None:
        super().__init__(vllm_config, device)
        self.context = context
        self.counters = counters
        self.lookup: Lookup | None = None  # set by the runner
        self.lean: LeanDrafter | None = None
        # The batch of `propose`, while its prompt tokens need only their keys and values.
        self._prompt_batch: InputBatch | None = None
        # vLLM has just made the first decode step's slots and attention metadata.
        self._first_step_ready = False
        self._recorder = CandidateRecorder()

    @property
    def greedy_head(self) -> GreedyHead | None:
        return self.lean.greedy_head if self.lean else None

    def graph_managers(self) -> list[RoleGraphManager]:
        decodes = self.num_speculative_steps > 1
        return [self.prefill_cudagraph_manager] + [self.decode_cudagraph_manager] * decodes

    def attention_groups(self) -> list[list[AttentionGroup]]:
        return list(self.attn_groups)

    def attention_layer_names(self) -> set[str]:
        return set(self.draft_attn_layer_names)

    def fallback_reason(self) -> str | None:
        return None if self.prefill_cudagraph_manager.graphs else "no full graphs for the drafter"

    def padded_rows(self, num_reqs: int) -> int | None:
        return self.decode_cudagraph_manager.dispatch(num_reqs, num_reqs, 1, 0).num_tokens

    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        drafts = propose_without_graphs(super().propose, verified, depth)
        self.revise(drafts, depth, verified.num_sampled, verified.num_wrong)
        return drafts

    def revise(
        self,
        drafts: torch.Tensor,
        depth: int,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        branches: Branches | None = None,
    ) -> None:
        """Let lookup replace some of `drafts` in place, and fill a tree's `branches`."""
        if self.lookup is not None:
            # Unlike the batch's, the speculator's own indices are -1 in a dummy run.
            step = Drafted(self.idx_mapping, num_sampled, num_rejected, drafts, depth)
            self.lookup.revise(step, self.temperature, self.draft_logits, branches)

    def first_candidates(self, verified: VerifiedBatch) -> torch.Tensor:
        """Run draft prefill. Returns (logit, token) pairs for each row's first draft."""
        return self._recorder.record(partial(propose_without_graphs, super().propose, verified, 1))

    def next_candidates(
        self,
        idx_mapping: torch.Tensor,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Run the model on its input buffers. Returns each token's candidates and hidden state."""
        for_lm_head, for_next_step = self._run_model(
            len(idx_mapping), attn_metadata, slot_mappings, None
        )
        return self._candidates(for_lm_head, idx_mapping), for_next_step

    def _candidates(self, hidden_states: torch.Tensor, idx_mapping: torch.Tensor) -> torch.Tensor:
        if self.greedy_head is not None:
            return self.greedy_head.top_candidates(hidden_states, idx_mapping)
        return top_pairs(self.compute_draft_logits(hidden_states, 0)).flatten(1)

    def refresh_copies(self) -> None:
        if self.lean is not None:
            self.lean.refresh()

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        if not SpeculationOptions.of(self.vllm_config).lean_drafter:
            return
        if self.speculative_config.prefill_context_kv_only:
            note_downgrade(
                "no lean drafter, as prefill_context_kv_only drafts nothing",
                'Set "lean_drafter": false in --speculative-config.',
            )
            return
        self.lean = LeanDrafter(
            *(self.vllm_config, self.context.backend, self.model, target_model),
            hidden_size=self.hidden_size,
            needs_all_logits=self.use_draft_logits or self.use_acceptance_estimator,
        )

    def capture(self) -> None:
        if self.lean is not None:
            self.lean.before_capture()
        super().capture()

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.lookup is not None:
            self.lookup.add_request(req_index)
        if self.lean is not None:
            self.lean.add_request(req_index, new_req_data.prefill_token_ids)

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        dp_sync_state: DPSyncState | None = None,
        dummy_run: bool = False,
        skip_attn_for_dummy_run: bool = False,
        mm_inputs: MultimodalInputs | None = None,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
    ) -> torch.Tensor:
        depth = num_speculative_tokens
        if depth is None:
            depth = self.num_speculative_steps
        agreed = dp_sync_state
        if agreed and (input_batch.num_scheduled_tokens != agreed.uniform_token_count).any():
            # The ranks' batches were uniform but had no decode graph, so vLLM has stretched this
            # idle rank's to fill a mixed one. Its drafter would take that for a disagreement.
            dp_sync_state = replace(agreed, uniform_token_count=None)
        # A connector saves a layer when its attention ends.
        no_connector = self.vllm_config.kv_transfer_config is None
        if no_connector and prompt_steps.is_worthwhile(input_batch, self.hidden_size):
            self._prompt_batch = input_batch
        drafts = super().propose(
            input_batch,
            attn_metadata,
            slot_mappings,
            last_hidden_states,
            aux_hidden_states,
            num_sampled,
            num_rejected,
            last_sampled,
            next_prefill_tokens,
            temperature,
            seeds,
            dp_sync_state,
            dummy_run,
            skip_attn_for_dummy_run,
            mm_inputs,
            is_profile,
            depth,
        )
        self._prompt_batch = None
        self.revise(drafts, depth, num_sampled, num_rejected)
        return drafts

    def on_prefill_begin(self, num_reqs: int) -> None:
        super().on_prefill_begin(num_reqs)
        if self.greedy_head and self.greedy_head.request_vocab:
            # The drafter's query ends with the tokens that this round has just produced.
            self.greedy_head.request_vocab.add_recent(
                self.idx_mapping[:num_reqs],
                self.input_buffers.input_ids,
                self.input_buffers.query_start_loc,
                self.last_token_indices,
                recent=self.num_speculative_steps + 1,
            )

    def _prefill(
        self,
        num_reqs: int,
        num_tokens: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode = CUDAGraphMode.NONE,
        mm_inputs: MultimodalInputs | None = None,
        skip_sample: bool = False,
    ) -> None:
        """Where no output is needed but each request's last, stop at the cache write."""
        inputs = (attn_metadata, slot_mappings, num_tokens_across_dp)
        # A replayed piece cannot be cut short, so a narrow step keeps its graphs.
        eager, batch = cudagraph_runtime_mode == CUDAGraphMode.NONE, self._prompt_batch
        layer = prompt_steps.stoppable_layer(self) if batch or (skip_sample and eager) else None
        if layer is None:
            super()._prefill(
                num_reqs, num_tokens, *inputs, cudagraph_runtime_mode, mm_inputs, skip_sample
            )
            return
        with worker_compat.stopping_before_attention(layer):
            self._run_model(num_tokens, *inputs, CUDAGraphMode.NONE, mm_inputs)
        if batch and not skip_sample:
            super()._prefill(num_reqs, num_reqs, *prompt_steps.keep_last_tokens(self, batch), None)

    def compute_draft_logits(self, hidden_states: torch.Tensor, spec_step_idx: int) -> torch.Tensor:
        if self.lean is None or self.lean.sampling_head is None:
            return super().compute_draft_logits(hidden_states, spec_step_idx)
        logits = self.lean.sampling_head.logits(hidden_states)
        return logits.to(self.vllm_config.model_config.head_dtype)

    def sample_draft(
        self,
        hidden_states: torch.Tensor,
        sample_src_positions: torch.Tensor,
        idx_mapping: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        draft_step: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> torch.Tensor:
        if self._recorder.active:
            candidates = self._candidates(hidden_states, idx_mapping)
            return argmax_candidates(self._recorder.keep(candidates))
        if self.greedy_head is not None:
            return argmax_candidates(self._candidates(hidden_states, idx_mapping))
        return super().sample_draft(
            *(hidden_states, sample_src_positions, idx_mapping, temperature, seeds),
            *(draft_step, draft_logits, spec_step_idx, num_steps),
        )

    def _run_fused_multi_step_decode(
        self,
        num_reqs: int,
        skip_attn: bool,
        batch_desc: BatchExecutionDescriptor,
        num_tokens_across_dp: torch.Tensor | None,
        seq_lens_cpu_upper_bound: torch.Tensor,
        num_speculative_steps: int,
    ) -> None:
        # vLLM prepares the first step here, unless it replays a graph that does so itself.
        self._first_step_ready = True
        super()._run_fused_multi_step_decode(
            *(num_reqs, skip_attn, batch_desc, num_tokens_across_dp),
            *(seq_lens_cpu_upper_bound, num_speculative_steps),
        )
        self._first_step_ready = False

    def _fused_multi_step_decode(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode,
        num_speculative_steps: int,
    ) -> None:
        inputs = (attn_metadata, slot_mappings, num_tokens_across_dp, cudagraph_runtime_mode)
        head = self.greedy_head
        group = self.only_cache_group() if attn_metadata else None
        if head is None or attn_metadata is None or group is None:
            super()._fused_multi_step_decode(
                num_reqs, num_tokens_padded, *inputs, num_speculative_steps
            )
            return
        if not self._first_step_ready:
            self.block_tables.compute_slot_mappings(
                self.idx_mapping[:num_reqs],
                self.input_buffers.query_start_loc,
                self.input_buffers.positions,
                num_tokens_padded,
            )
        lasting = self.context.backend.lasting_draft_metadata_builders()
        reusable = all(type(g.get_metadata_builder()) in lasting for g in self.attn_groups[group])
        # A lean greedy step has three kernels besides the model's own.
        for step in range(1, num_speculative_steps):
            if not reusable or (step == 1 and not self._first_step_ready):
                self._update_draft_decode_metadata(attn_metadata, num_reqs)
            self._prepare_eplb_forward(num_reqs)
            for_lm_head, for_next_step = self._run_model(num_tokens_padded, *inputs)
            candidates = head.top_candidates(for_lm_head[:num_reqs], self.idx_mapping)
            advance(self, group, step, candidates, for_next_step)

    def only_cache_group(self) -> int | None:
        """The drafter's cache group, if it has one, with a plain slot for each token."""
        tables, used = self.block_tables, [i for i, row in enumerate(self.attn_groups) if row]
        plain = len(used) == 1 and tables.cp_size == 1 and tables._slot_mapping_enabled[used[0]]
        return used[0] if plain else None

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        modes = choose_graph_modes(self, cudagraph_mode)
        self.prefill_cudagraph_manager = EaglePrefillGraphManager(
            self.prefill_cudagraph_manager, modes.prefill, self.context
        )
        self.decode_cudagraph_manager = EagleDecodeGraphManager(
            self.decode_cudagraph_manager,
            modes.decode,
            self.context,
            fused=self.supports_decode_metadata_update,
        )

    def _build_drafter_attn_metadata(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
        cg_mode: CUDAGraphMode = CUDAGraphMode.NONE,
        for_capture: bool = False,
    ) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        # `_prefill` runs the two passes eagerly. A full graph is replayed without calling it.
        two_passes = (
            self._prompt_batch is not None
            and cg_mode != CUDAGraphMode.FULL
            and prompt_steps.stoppable_layer(self) is not None
        )
        mode = CUDAGraphMode.NONE if two_passes else cg_mode
        self.counters.step(EaglePrefillGraphManager.role, mode)
        return super()._build_drafter_attn_metadata(
            input_batch, attn_metadata, slot_mappings, cg_mode, for_capture
        )

    def _prepare_decode_inputs(
        self,
        input_batch: InputBatch,
        num_rejected: torch.Tensor,
        num_reqs: int,
        skip_attn: bool,
        batch_desc: BatchExecutionDescriptor,
    ) -> None:
        self.counters.step(EagleDecodeGraphManager.role, batch_desc.cg_mode)
        super()._prepare_decode_inputs(input_batch, num_rejected, num_reqs, skip_attn, batch_desc)

    def _build_uniform_attn_metadata(
        self,
        batch_desc: BatchExecutionDescriptor,
        num_reqs: int,
        num_query_per_req: int,
        seq_lens_cpu_upper_bound: torch.Tensor,
        step: int,
        causal: bool | Mapping[int, bool] = True,
        dcp_local_seq_lens: torch.Tensor | None = None,
    ) -> dict[str, Any] | None:
        if self.context.backend.capabilities.host_lengths:
            # vLLM adds the step to this, but does not subtract the rejected tokens.
            first = max(step, 1)
            seq_lens_cpu_upper_bound = torch.from_numpy(
                self.context.lengths(first).seq_lens - first
            )
        return super()._build_uniform_attn_metadata(
            *(batch_desc, num_reqs, num_query_per_req, seq_lens_cpu_upper_bound),
            *(step, causal, dcp_local_seq_lens),
        )


class AccelEagleSpeculator(AccelSpeculator, EagleSpeculator):
    """Serves `eagle` and `eagle3`."""


class AccelMTPSpeculator(AccelSpeculator, MTPSpeculator):
    """Serves `mtp`."""
