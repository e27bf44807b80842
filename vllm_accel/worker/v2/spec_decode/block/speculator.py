"""vLLM's DFlash and DSpark speculators, on our graph manager, with the lean drafter and lookup."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.backends.base import block_step
from vllm_accel.compat.drafters import project_context_with_layers
from vllm_accel.compilation.manager import GraphContext, RoleGraphManager
from vllm_accel.config.options import SpeculationOptions, draft_depths
from vllm_accel.drafters.base import (
    MultimodalInputs,
    VerifiedBatch,
    propose_without_graphs,
)
from vllm_accel.drafters.candidates import NUM_CANDIDATES, CandidateRecorder, top_pairs
from vllm_accel.drafters.lean.block import MAX_DRAFTS, BlockHead, LeanBlockDrafter
from vllm_accel.drafters.lookup.branches import Branches
from vllm_accel.drafters.lookup.drafter import Lookup
from vllm_accel.drafters.lookup.inputs import Drafted
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.spec_decode.block.manager import BlockGraphManager


def _with_index_minus_one(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros like `tensor`, with room before their start. Four elements keep them aligned."""
    return tensor.new_zeros(4 + len(tensor))[4:]


class AccelDFlashSpeculator(DFlashSpeculator):
    """Implements `Drafter`."""

    query_cudagraph_manager: BlockGraphManager
    temperature: torch.Tensor
    seeds: torch.Tensor
    num_speculative_steps: int
    num_query_per_req: int

    def __init__(
        self,
        vllm_config: VllmConfig,
        device: torch.device,
        context: GraphContext,
        counters: StepCounters,
    ) -> None:
        self._max_depth: int = vllm_config.num_speculative_tokens
        super().__init__(vllm_config, device)
        self.context, self.counters = context, counters
        self.lookup: Lookup | None = None
        self.lean: LeanBlockDrafter | None = None
        # vLLM's input kernel copies each row's settings by its index, a pad row's too.
        self.temperature = _with_index_minus_one(self.temperature)
        self.seeds = _with_index_minus_one(self.seeds)
        # 1 if a block's first token, the last sampled one, gives no draft. Otherwise 0.
        self._anchor_tokens = self.num_query_per_req - self._max_depth
        # By depth, the attributes with which vLLM's code drafts a block of that many tokens.
        self._layouts = {self._max_depth: self._layout(self._max_depth)}
        self._capturing = False
        self._recorder = CandidateRecorder()

    def _layout(self, depth: int) -> dict[str, Any]:
        columns = torch.arange(depth, dtype=torch.int32, device=self.device)
        return {
            "num_speculative_steps": depth,
            "num_query_per_req": depth + self._anchor_tokens,
            "draft_tokens": self.draft_tokens[:, :depth],
            "sample_col": columns.repeat(self.max_num_reqs),
        }

    @contextmanager
    def _at_depth(self, depth: int) -> Iterator[None]:
        """Draft blocks of `depth` tokens, which cost less than full ones, if it has a layout."""
        before = self._layouts[self.num_speculative_steps]
        self.__dict__.update(self._layouts.get(depth, before))
        try:
            yield
        finally:
            self.__dict__.update(before)

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        lean = SpeculationOptions.of(self.vllm_config).lean_drafter
        if lean and (self.context_kv_only or not self._has_plain_model()):
            cause = "prefill_context_kv_only" if self.context_kv_only else type(self.model).__name__
            note_downgrade(
                f"no lean drafter with {cause}",
                'Set "lean_drafter": false in --speculative-config.',
            )
        if not self._has_plain_model():
            return
        if not self.context.backend.capabilities.known_to_vllm:
            project_context_with_layers(self.model.model)
        depths = filter(None, draft_depths(self.vllm_config))
        self._layouts |= {depth: self._layout(depth) for depth in depths}
        if lean and not self.context_kv_only:
            self.lean = LeanBlockDrafter(
                *(self.vllm_config, self.context.backend, self.model, target_model),
                original_head_reason=self._original_head_reason(),
            )

    def _has_plain_model(self) -> bool:
        """Whether it is vLLM's Qwen3 drafter. Others have kernels that are built for one depth."""
        from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
        from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM

        return type(self.model) in (DFlashQwen3ForCausalLM, Qwen3DSparkForCausalLM)

    def _original_head_reason(self) -> str | None:
        """Why the lean drafter must leave the LM head alone, if it must."""
        if self.use_draft_logits or self.enable_adaptive_verification:
            return "its exact logits are needed"
        return None

    def _lean_head(self, num_drafts: int) -> BlockHead | None:
        return self.lean.head if self.lean and num_drafts <= MAX_DRAFTS else None

    def refresh_copies(self) -> None:
        if self.lean is not None:
            self.lean.refresh()

    def graph_managers(self) -> list[RoleGraphManager]:
        return [self.query_cudagraph_manager]

    def attention_groups(self) -> list[list[AttentionGroup]]:
        return list(self.attn_groups)

    def attention_layer_names(self) -> set[str]:
        return set(self.draft_attn_layer_names)

    def fallback_reason(self) -> str | None:
        if not self._has_plain_model():
            return f"block drafter {type(self.model).__name__}"
        return None if self.query_cudagraph_manager.graphs else "no full graphs for the drafter"

    def padded_rows(self, num_reqs: int) -> int | None:
        return None  # it has no experts, so data-parallel ranks draft on their own

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        stock, eager = self.query_cudagraph_manager, self.speculative_config.enforce_eager
        self.query_cudagraph_manager = BlockGraphManager(
            stock,
            CUDAGraphMode.NONE if eager else stock.cudagraph_mode,
            [depth + self._anchor_tokens for depth in self._layouts],
            self.context,
        )

    def capture(self) -> None:
        if self.lean is not None:
            self.lean.before_capture()
        self._capturing = True
        try:
            super().capture()
        finally:
            self._capturing = False

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.lookup is not None:
            self.lookup.add_request(req_index)

    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        self._run_drafter(verified, depth)
        return self.revise(verified.batch, verified.num_sampled, verified.num_wrong, depth)

    def block_candidates(self, verified: VerifiedBatch) -> torch.Tensor:
        """Draft a whole block. Returns (logit, token) pairs [rows, k, count, 2], best first."""
        candidates = self._recorder.record(partial(self._run_drafter, verified, self._max_depth))
        return candidates.unflatten(0, (-1, self._max_depth))

    def _candidates(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if (head := self._lean_head(len(hidden_states))) is None:
            return top_pairs(self.compute_draft_logits(hidden_states, 0))
        logits, tokens = head.top_candidates(hidden_states).unflatten(1, (-1, 2)).unbind(2)
        logits, best = logits.topk(min(NUM_CANDIDATES, logits.shape[1]))
        tokens = tokens.gather(1, best)
        # Some tokens lie in two of the lean LM head's blocks.
        logits[:, 1:].masked_fill_(tokens[:, 1:] == tokens[:, :-1], -torch.inf)
        return torch.stack([logits, tokens], dim=2)

    def _run_drafter(self, verified: VerifiedBatch, depth: int) -> None:
        if self.draft_logits is not None:
            self.temperature.copy_(verified.temperature)
            self.seeds.copy_(verified.seeds)
        verified = replace(verified, temperature=self.temperature, seeds=self.seeds)
        with self._at_depth(depth):
            propose_without_graphs(super().propose, verified, depth)

    def revise(
        self,
        batch: InputBatch,
        num_sampled: torch.Tensor,
        num_wrong: torch.Tensor,
        depth: int,
        branches: Branches | None = None,
    ) -> torch.Tensor:
        drafts = self.draft_tokens[: batch.num_reqs]
        if self.lookup is not None:
            step = Drafted(batch.idx_mapping, num_sampled, num_wrong, drafts, depth)
            self.lookup.revise(step, self.temperature, self.draft_logits, branches)
        return drafts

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
        depth = self._max_depth if num_speculative_tokens is None else num_speculative_tokens
        with self._at_depth(depth):
            block = super().propose(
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
        if dummy_run:  # Its rows have the indices of real requests, which lookup would learn from.
            return block
        return self.revise(input_batch, num_sampled, num_rejected, depth)

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        # A step may verify deeper than it drafts.
        return min(num_reqs * (self._max_depth + 1), self.max_num_tokens)

    def _prepare_graph_replay(
        self,
        input_batch: InputBatch,
        num_graph_reqs: int,
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_rejected: torch.Tensor,
        dummy_run: bool,
    ) -> None:
        self.counters.step(BlockGraphManager.role, CUDAGraphMode.FULL)
        super()._prepare_graph_replay(
            *(input_batch, num_graph_reqs, last_hidden_states, aux_hidden_states),
            *(num_rejected, dummy_run),
        )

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
        if batch_desc.cg_mode != CUDAGraphMode.FULL:
            self.counters.step(BlockGraphManager.role, batch_desc.cg_mode)
        if self.context.backend.capabilities.host_lengths:
            # vLLM adds the block to this, but does not subtract the rejected tokens.
            exact = self.context.lengths(block_step(num_query_per_req)).seq_lens
            seq_lens_cpu_upper_bound = torch.from_numpy(exact - step)
        return super()._build_uniform_attn_metadata(
            *(batch_desc, num_reqs, num_query_per_req, seq_lens_cpu_upper_bound),
            *(step, causal, dcp_local_seq_lens),
        )

    def _generate_draft(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode = CUDAGraphMode.NONE,
    ) -> None:
        depth = self.num_speculative_steps
        if self._capturing:  # only the graph's shape tells its depth
            depth = num_tokens_padded // num_reqs - self._anchor_tokens
        with self._at_depth(depth):
            super()._generate_draft(
                *(num_reqs, num_tokens_padded, attn_metadata, slot_mappings),
                *(num_tokens_across_dp, cudagraph_runtime_mode),
            )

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
            return self._recorder.keep(self._candidates(hidden_states))[:, 0, 1].long()
        if head := self._lean_head(len(hidden_states)):
            return head.best_tokens(hidden_states)
        return super().sample_draft(
            *(hidden_states, sample_src_positions, idx_mapping, temperature, seeds),
            *(draft_step, draft_logits, spec_step_idx, num_steps),
        )


class AccelDSparkSpeculator(AccelDFlashSpeculator, DSparkSpeculator):
    """DFlash with a Markov head, through which each draft depends on the one before."""

    def _layout(self, depth: int) -> dict[str, Any]:
        rows = torch.arange(self.max_num_reqs, device=self.device)
        return super()._layout(depth) | {"_anchor_idx": rows * (depth + self._anchor_tokens)}

    def _original_head_reason(self) -> str | None:
        return "dspark_draft_topk is set" if self._draft_topk else super()._original_head_reason()

    def _sample_sequential(self, num_reqs: int, head_hidden: torch.Tensor) -> None:
        num_drafts = num_reqs * self.num_speculative_steps
        if (head := self._lean_head(num_drafts)) is None:
            super()._sample_sequential(num_reqs, head_hidden)
            return
        head.best_chain(
            head_hidden[self.sample_indices[:num_drafts]],
            self.input_buffers.input_ids[self._anchor_idx[:num_reqs]],
            self.draft_tokens[:num_reqs],
        )
