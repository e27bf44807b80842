"""vLLM's Eagle and MTP speculators, on our graph managers, with the lean drafter and lookup."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)

from vllm_accel.backends.base import TreeMask
from vllm_accel.backends.block_tables import tables_by_layer
from vllm_accel.backends.low_precision import LowPrecisionMatmul
from vllm_accel.compat import worker as worker_compat
from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.candidates import top_pairs
from vllm_accel.drafters.lean import lm_head
from vllm_accel.drafters.lean.advance import advance
from vllm_accel.drafters.lean.copies import Head
from vllm_accel.drafters.lean.greedy_head import GreedyHead
from vllm_accel.drafters.lean.kernels import argmax_candidates
from vllm_accel.drafters.lean.layers import original_weights
from vllm_accel.drafters.tree.attention import attending_by, layers_named
from vllm_accel.drafters.tree.by_level import LevelGrower
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.round.matching import verifies_by_matching
from vllm_accel.round.shape import RoundShape
from vllm_accel.target.drafter import FusedDrafter
from vllm_accel.target.scratch import Engine
from vllm_accel.worker.v2.managers import EagleDecodeGraphManager, EaglePrefillGraphManager
from vllm_accel.worker.v2.spec_decode import prompt_steps
from vllm_accel.worker.v2.spec_decode.graph_modes import choose_graph_modes
from vllm_accel.worker.v2.spec_decode.with_model import ModelSpeculator, MultimodalInputs


class AccelARSpeculator(ModelSpeculator, TargetDependentARSpeculator):
    """Drafts one token in each pass. Implements `StepDrafter`."""

    prefill_cudagraph_manager: EaglePrefillGraphManager
    decode_cudagraph_manager: EagleDecodeGraphManager
    sampling_head: lm_head.SamplingHead | None = None  # the lean drafter's, for sampled drafts

    def fallback_reason(self) -> str | None:
        return None if self.prefill_cudagraph_manager.graphs else "no full graphs for the drafter"

    def padded_rows(self, num_reqs: int) -> int | None:
        return self.decode_cudagraph_manager.dispatch(num_reqs, num_reqs, 1, 0).num_tokens

    def no_trees_reason(self) -> str | None:
        return "a drafter with several cache groups" if self._only_cache_group() is None else None

    def tree_masked_layer_names(self) -> set[str]:
        return self.attention_layer_names()

    def _tree_grower(self, pool: NodePool) -> LevelGrower:
        group = self._only_cache_group()
        assert group is not None
        return LevelGrower(self, group, pool)

    def first_candidates(self, verified: VerifiedBatch) -> torch.Tensor:
        return self._recorder.record(partial(self.draft, verified, depth=1))

    def next_candidates(
        self,
        idx_mapping: torch.Tensor,
        attn_metadata: dict[str, Any],
        slot_mapping: torch.Tensor,
        mask: TreeMask,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        names = self.draft_attn_layer_names
        tables = tables_by_layer(self.target_attn_groups, self.block_tables)
        with attending_by(
            mask, layers_named(self.vllm_config, names), tables, self.context.backend
        ):
            for_lm_head, for_next_step = self._run_model(
                len(idx_mapping), attn_metadata, dict.fromkeys(names, slot_mapping), None
            )
        return self._candidates(for_lm_head), for_next_step

    def _candidates(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if head := self._lean_head(len(hidden_states)):
            return head.block_bests(hidden_states)
        return top_pairs(self.compute_draft_logits(hidden_states, 0)).flatten(1)

    def _original_head_reason(self, matmul: type[LowPrecisionMatmul]) -> str | None:
        vocab_size = self.req_states.vocab_size
        return lm_head.unsupported_reason(self.model, self.hidden_size, vocab_size, matmul)

    def _copy_head(self, matmul: type[LowPrecisionMatmul]) -> Head:
        shard = lm_head.Shard(self.model, self.req_states.vocab_size)
        if self.use_draft_logits or self.use_acceptance_estimator:
            self.sampling_head = lm_head.SamplingHead(shard, matmul)
            return self.sampling_head
        self.greedy_head = GreedyHead(shard, matmul)
        return self.greedy_head

    def _propose(self, verified: VerifiedBatch, depth: int, **options: Any) -> torch.Tensor:
        agreed = verified.dp_sync_state
        if agreed and (verified.batch.num_scheduled_tokens != agreed.uniform_token_count).any():
            # The ranks' batches were uniform but had no decode graph, so vLLM has stretched this
            # idle rank's to fill a mixed one. Its drafter would take that for a disagreement.
            verified = replace(verified, dp_sync_state=replace(agreed, uniform_token_count=None))
        return super()._propose(verified, depth, **options)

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
        batch = attn_metadata.batch if isinstance(attn_metadata, prompt_steps.TwoPasses) else None
        # A replayed piece cannot be cut short, so a narrow step keeps its graphs.
        drafts_nothing = skip_sample and cudagraph_runtime_mode == CUDAGraphMode.NONE
        layer = prompt_steps.stoppable_layer(self) if batch or drafts_nothing else None
        if layer is None:
            super()._prefill(
                num_reqs,
                num_tokens,
                attn_metadata,
                slot_mappings,
                num_tokens_across_dp,
                cudagraph_runtime_mode,
                mm_inputs,
                skip_sample,
            )
            return
        with worker_compat.stopping_before_attention(layer):
            self._run_model(
                num_tokens, attn_metadata, slot_mappings, num_tokens_across_dp, mm_inputs=mm_inputs
            )
        if batch and not skip_sample:
            attn_metadata, slot_mappings = prompt_steps.keep_last_tokens(self, batch)
            super()._prefill(num_reqs, num_reqs, attn_metadata, slot_mappings, None)

    def compute_draft_logits(self, hidden_states: torch.Tensor, spec_step_idx: int) -> torch.Tensor:
        if self.sampling_head is None:
            return super().compute_draft_logits(hidden_states, spec_step_idx)
        logits = self.sampling_head.logits(hidden_states)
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
            candidates = self._candidates(hidden_states)
            return argmax_candidates(self._recorder.keep(candidates))
        if head := self._lean_head(len(hidden_states)):
            return head.best_tokens(hidden_states)
        return super().sample_draft(
            hidden_states,
            sample_src_positions,
            idx_mapping,
            temperature,
            seeds,
            draft_step,
            draft_logits,
            spec_step_idx,
            num_steps,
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
        replays = batch_desc.cg_mode == CUDAGraphMode.FULL
        if replays or skip_attn or not self._takes_lean_steps(num_reqs):
            super()._run_fused_multi_step_decode(
                num_reqs,
                skip_attn,
                batch_desc,
                num_tokens_across_dp,
                seq_lens_cpu_upper_bound,
                num_speculative_steps,
            )
            return
        slots = self._compute_slots(num_reqs, batch_desc.num_tokens)
        attn_metadata = self._build_uniform_attn_metadata(
            batch_desc, num_reqs, 1, seq_lens_cpu_upper_bound, step=1
        )
        assert attn_metadata is not None
        self._lean_steps(
            num_reqs,
            batch_desc.num_tokens,
            attn_metadata,
            build_slot_mappings_by_layer(slots, self.kv_cache_config),
            num_tokens_across_dp,
            num_speculative_steps,
            metadata_is_current=True,
        )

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
        if attn_metadata is None or not self._takes_lean_steps(num_reqs):
            super()._fused_multi_step_decode(
                num_reqs,
                num_tokens_padded,
                attn_metadata,
                slot_mappings,
                num_tokens_across_dp,
                cudagraph_runtime_mode,
                num_speculative_steps,
            )
            return
        # vLLM is capturing a decode graph, which must prepare its first step itself.
        self._compute_slots(num_reqs, num_tokens_padded)
        self._lean_steps(
            num_reqs,
            num_tokens_padded,
            attn_metadata,
            slot_mappings,
            num_tokens_across_dp,
            num_speculative_steps,
            metadata_is_current=False,
        )

    def _takes_lean_steps(self, num_reqs: int) -> bool:
        return self._lean_head(num_reqs) is not None and self._only_cache_group() is not None

    def _compute_slots(self, num_reqs: int, num_tokens_padded: int) -> torch.Tensor:
        return self.block_tables.compute_slot_mappings(
            self.idx_mapping[:num_reqs],
            self.input_buffers.query_start_loc[: num_reqs + 1],
            self.input_buffers.positions[:num_reqs],
            num_tokens_padded,
        )

    def _lean_steps(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        depth: int,
        metadata_is_current: bool,
    ) -> None:
        """The greedy steps after the first draft. Each has three kernels besides the model's."""
        group = self._only_cache_group()
        assert group is not None
        lasting = self.context.backend.lasting_draft_metadata_builders()
        reusable = all(type(g.get_metadata_builder()) in lasting for g in self.attn_groups[group])
        for step in range(1, depth):
            if not reusable or (step == 1 and not metadata_is_current):
                self._update_draft_decode_metadata(attn_metadata, num_reqs)
            self._prepare_eplb_forward(num_reqs)
            for_lm_head, for_next_step = self._run_model(
                num_tokens_padded, attn_metadata, slot_mappings, num_tokens_across_dp
            )
            candidates = self._candidates(for_lm_head[:num_reqs])
            advance(self, group, step, candidates, for_next_step)

    def _only_cache_group(self) -> int | None:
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
        attn_metadata, slot_mappings = super()._build_drafter_attn_metadata(
            input_batch, attn_metadata, slot_mappings, cg_mode, for_capture
        )
        # vLLM hands this metadata to `_prefill`, unless it replays a full graph.
        if cg_mode != CUDAGraphMode.FULL and prompt_steps.takes_two_passes(self, input_batch):
            attn_metadata = prompt_steps.TwoPasses(attn_metadata, input_batch)
            cg_mode = CUDAGraphMode.NONE
        self.counters.step(EaglePrefillGraphManager.role, cg_mode)
        return attn_metadata, slot_mappings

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
        if self.context.backend.needs_host_lengths(self.vllm_config):
            # vLLM adds the step to this, but does not subtract the rejected tokens.
            first = max(step, 1)
            seq_lens_cpu_upper_bound = torch.from_numpy(
                self.context.lengths(first).seq_lens - first
            )
        return super()._build_uniform_attn_metadata(
            batch_desc,
            num_reqs,
            num_query_per_req,
            seq_lens_cpu_upper_bound,
            step,
            causal,
            dcp_local_seq_lens,
        )


class AccelEagleSpeculator(AccelARSpeculator, EagleSpeculator):
    """Serves `eagle` and `eagle3`."""


class AccelMTPSpeculator(AccelARSpeculator, MTPSpeculator):
    """Serves `mtp`."""

    fused: FusedDrafter

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fused = FusedDrafter(self.context.backend, original_weights)

    def choose_passes(self, target: Engine, shapes: list[RoundShape]) -> None:
        if not verifies_by_matching(self.vllm_config):
            return  # Drafts that change with the batch's shape would sway a seeded reply.
        # A round keeps the target's block tables up to date, and its groups hold our layer too.
        names = self.draft_attn_layer_names
        groups = [[g for g in row if names & {*g.layer_names}] for row in target.attn_groups]
        engine = target._replace(
            model=self.model, input_buffers=self.input_buffers, attn_groups=groups
        )
        first = [(shape.rows, shape.chain.verify_len) for shape in shapes if shape.drafts.depth]
        later = [(shape.rows, 1) for shape in shapes if shape.drafts.depth > 1]
        self.fused.choose(engine, first + later)

    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        # At depth 0 the pass ends with its cache write, which is less work than a fused one.
        if not (depth and self.fused.verdicts):
            return super().draft(verified, depth)
        with self.fused.standing_in(verified.batch.num_reqs):
            return super().draft(verified, depth)
