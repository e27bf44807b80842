"""What our speculators with a model share: the lean drafter, lookup, and a way into `propose`."""

from abc import abstractmethod
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.backends.low_precision import LowPrecisionMatmul
from vllm_accel.compilation.manager import GraphContext
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.base import Drafter, VerifiedBatch
from vllm_accel.drafters.candidates import CandidateRecorder
from vllm_accel.drafters.lean.copies import Head, LeanCopies
from vllm_accel.drafters.lean.greedy_head import GreedyHead
from vllm_accel.drafters.lookup.drafters import WithLookup
from vllm_accel.drafters.lookup.inputs import Drafted
from vllm_accel.drafters.lookup.lookup import TURN_OFF, build_lookup
from vllm_accel.drafters.tree.drafter import TreeDrafter, TreeGrower
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.errors import AccelError
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator

MultimodalInputs = tuple[list[torch.Tensor], torch.Tensor]


class ModelSpeculator(AccelSpeculator, DraftModelSpeculator):
    """Implements `Drafter`. A subclass lists one of vLLM's speculators after it."""

    # The lean drafter's, unless drafts are sampled or the model must keep its own LM head.
    greedy_head: GreedyHead | None = None

    def __init__(
        self,
        vllm_config: VllmConfig,
        device: torch.device,
        req_states: RequestState,
        context: GraphContext,
        counters: StepCounters,
    ) -> None:
        super().__init__(vllm_config, device)
        self.req_states, self.context, self.counters = req_states, context, counters
        self.lean: LeanCopies | None = None
        self._recorder = CandidateRecorder()
        options = SpeculationOptions.of(vllm_config)
        if options.lookup:
            if self.draft_watermarker is not None:
                raise AccelError(
                    f"lookup would leave the tokens that it drafts unwatermarked. {TURN_OFF}"
                )
            self.lookup = build_lookup(req_states, self.vocab_size, options)

    @abstractmethod
    def _tree_grower(self, pool: NodePool) -> TreeGrower: ...

    @abstractmethod
    def _original_head_reason(self, matmul: type[LowPrecisionMatmul]) -> str | None:
        """Why the lean drafter must leave the LM head alone, if it must."""

    @abstractmethod
    def _copy_head(self, matmul: type[LowPrecisionMatmul]) -> Head: ...

    def _lean_head(self, num_drafts: int) -> GreedyHead | None:
        """The lean LM head, if it is the faster one for this many drafts at once."""
        head = self.greedy_head
        return head if head is not None and num_drafts <= head.max_drafts else None

    def _not_lean_reason(self) -> str | None:
        kv_only = self.speculative_config.prefill_context_kv_only
        return "prefill_context_kv_only" if kv_only else None

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        if not SpeculationOptions.of(self.vllm_config).lean_drafter:
            return
        if reason := self._not_lean_reason():
            note_downgrade(
                f"no lean drafter with {reason}",
                'Set "lean_drafter": false in --speculative-config.',
            )
            return
        matmul = self.context.backend.low_precision_matmul()
        with torch.no_grad():
            self.lean = LeanCopies(
                self.model,
                target_model,
                matmul,
                copy_head=partial(self._copy_head, matmul),
                original_head_reason=self._original_head_reason(matmul),
            )

    def capture(self) -> None:
        if self.lean is not None:
            self.lean.before_capture()
        super().capture()  # type: ignore[safe-super]

    def weights_changed(self) -> None:
        if self.lean is not None:
            self.lean.refresh()

    def attention_groups(self) -> list[list[AttentionGroup]]:
        return list(self.attn_groups)

    def attention_layer_names(self) -> set[str]:
        return set(self.draft_attn_layer_names)

    def drafter(self) -> Drafter:
        return self._with_lookup() or self

    def tree_drafter(self, pool: NodePool) -> TreeDrafter:
        return TreeDrafter(self._tree_grower(pool), pool, self._with_lookup())

    def _with_lookup(self) -> WithLookup | None:
        return None if self.lookup is None else WithLookup(self, self.lookup, self.draft_logits)

    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        # With `is_profile` vLLM launches kernels in place of its graphs, which cannot be captured.
        return self._propose(verified, depth, is_profile=True)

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
        verified = VerifiedBatch(
            batch=input_batch,
            attn_metadata=attn_metadata,
            slot_mappings=slot_mappings,
            hidden_states=last_hidden_states,
            aux_hidden_states=aux_hidden_states,
            num_sampled=num_sampled,
            num_rejected=num_rejected,
            num_wrong=num_rejected,
            last_sampled=last_sampled,
            next_prefill_tokens=next_prefill_tokens,
            temperature=temperature,
            seeds=seeds,
            dp_sync_state=dp_sync_state,
        )
        drafts = self._propose(
            verified,
            depth,
            dummy_run=dummy_run,
            skip_attn_for_dummy_run=skip_attn_for_dummy_run,
            mm_inputs=mm_inputs,
            is_profile=is_profile,
        )
        # A dummy run's rows have the indices of real requests, which lookup would learn from.
        if self.lookup is not None and not dummy_run:
            step = Drafted(input_batch.idx_mapping, num_sampled, num_rejected, drafts, depth)
            self.lookup.revise(step, temperature, self.draft_logits)
        return drafts

    def _propose(self, verified: VerifiedBatch, depth: int, **options: Any) -> torch.Tensor:
        """vLLM's `propose`, on both paths. Returns drafts [rows, k]."""
        return super().propose(  # type: ignore[safe-super]
            verified.batch,
            verified.attn_metadata,
            verified.slot_mappings,
            verified.hidden_states,
            verified.aux_hidden_states,
            verified.num_sampled,
            verified.num_rejected,
            verified.last_sampled,
            verified.next_prefill_tokens,
            verified.temperature,
            verified.seeds,
            verified.dp_sync_state,
            num_speculative_tokens=depth,
            **options,
        )
