"""vLLM's Eagle and MTP speculators, on our graph managers."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)

from vllm_accel.compat import worker as worker_compat
from vllm_accel.compilation.manager import GraphContext
from vllm_accel.config.options import SWITCHES, SpeculationOptions
from vllm_accel.errors import AccelError
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.managers import EagleDecodeGraphManager, EaglePrefillGraphManager
from vllm_accel.worker.v2.spec_decode.graph_modes import EAGER, DraftGraphModes, draft_graph_modes
from vllm_accel.worker.v2.spec_decode.lookup.drafter import Lookup
from vllm_accel.worker.v2.spec_decode.lookup.inputs import Drafted


class AccelSpeculator(TargetDependentARSpeculator):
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
        self.lookup: Lookup | None = None

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.lookup is not None:
            self.lookup.add_request(req_index)

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        *args: Any,
        num_speculative_tokens: int | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        depth = num_speculative_tokens
        if depth is None:
            depth = self.num_speculative_steps
        agreed = kwargs.get("dp_sync_state")
        if agreed and (input_batch.num_scheduled_tokens != agreed.uniform_token_count).any():
            # The ranks' batches were uniform but had no decode graph, so vLLM has stretched this
            # idle rank's to fill a mixed one. Its drafter would take that for a disagreement.
            kwargs["dp_sync_state"] = replace(agreed, uniform_token_count=None)
        drafts: torch.Tensor = super().propose(
            input_batch,
            attn_metadata,
            slot_mappings,
            last_hidden_states,
            aux_hidden_states,
            num_sampled,
            num_rejected,
            *args,
            num_speculative_tokens=depth,
            **kwargs,
        )
        if self.lookup is not None:
            # Unlike the batch's, the speculator's own slots are -1 in a dummy run.
            step = Drafted(self.idx_mapping, num_sampled, num_rejected, drafts, depth)
            self.lookup.revise(step, self.temperature, self.draft_logits)
        return drafts

    def _prefill(self, *args: Any, skip_sample: bool = False, **kwargs: Any) -> None:
        # A replayed piece cannot be cut short, and a peer may be waiting in a later collective.
        only_cache = skip_sample and kwargs["cudagraph_runtime_mode"] == CUDAGraphMode.NONE
        alone = self.dp_size == 1 and self.pcp_manager is None
        layer = self._only_attention_layer() if only_cache and alone else None
        with worker_compat.stopping_before_attention(layer) if layer else nullcontext():
            super()._prefill(*args, skip_sample=skip_sample, **kwargs)

    def _only_attention_layer(self) -> Attention | None:
        """The drafter's one layer with a cache, if it writes that before it attends."""
        layers = self.vllm_config.compilation_config.static_forward_context
        match [layers[name] for name in self.draft_attn_layer_names]:
            case [Attention() as layer] if not layer.attn_backend.forward_includes_kv_cache_update:
                return layer
        return None

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        modes = self._graph_modes(cudagraph_mode)
        self.prefill_cudagraph_manager = EaglePrefillGraphManager(
            self.prefill_cudagraph_manager, modes.prefill, self.context
        )
        self.decode_cudagraph_manager = EagleDecodeGraphManager(
            self.decode_cudagraph_manager,
            modes.decode,
            self.context,
            fused=self.supports_decode_metadata_update,
        )

    def _graph_modes(self, target_mode: CUDAGraphMode) -> DraftGraphModes:
        if self.speculative_config.enforce_eager:
            return EAGER
        # A builder that looks at head counts must find the drafter's.
        config = copy.copy(self.attn_vllm_config)
        config.model_config = self.draft_model_config
        support = attn_utils.get_attn_cg_support(
            self.attn_groups, config, self.draft_attn_layer_names
        )
        modes = draft_graph_modes(target_mode, support.min_cg_support)
        if modes.prefill != target_mode:
            note_downgrade(
                f"the drafter's graphs are {modes.prefill.name}, not {target_mode.name}, because "
                f"{support.min_cg_attn_backend} supports no more for its shapes",
                "Choose another attention_backend in --speculative-config.",
            )
        return modes

    def _build_drafter_attn_metadata(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
        cg_mode: CUDAGraphMode = CUDAGraphMode.NONE,
        for_capture: bool = False,
    ) -> Any:
        self.counters.step(EaglePrefillGraphManager.role, cg_mode)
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
        self, *, seq_lens_cpu_upper_bound: torch.Tensor, step: int, **kwargs: Any
    ) -> Any:
        if self.context.backend.capabilities.host_lengths:
            # vLLM adds the step to this, but does not subtract the rejected tokens.
            seq_lens_cpu_upper_bound = torch.from_numpy(self.context.lengths(step).seq_lens - step)
        return super()._build_uniform_attn_metadata(
            seq_lens_cpu_upper_bound=seq_lens_cpu_upper_bound, step=step, **kwargs
        )


class AccelEagleSpeculator(AccelSpeculator, EagleSpeculator):
    """Serves `eagle` and `eagle3`."""


class AccelMTPSpeculator(AccelSpeculator, MTPSpeculator):
    """Serves `mtp`."""


# By exact type: a subclass of these is some model's own speculator, and stays as it is.
REPLACEMENTS: dict[type, type[AccelSpeculator]] = {
    EagleSpeculator: AccelEagleSpeculator,
    MTPSpeculator: AccelMTPSpeculator,
}


def refuse_foreign_speculator(speculator: object, config: VllmConfig) -> None:
    """The lean drafter and lookup are parts of our speculators, and no other would run them."""
    options = SpeculationOptions.of(config)
    asked = [name for name in SWITCHES if getattr(options, name)]
    if asked and not isinstance(speculator, AccelSpeculator):
        off = ", ".join(f'"{name}": false' for name in asked)
        raise AccelError(
            f"{' and '.join(asked)} cannot run with {type(speculator).__name__}, only with an "
            f"EAGLE, EAGLE-3 or single-module MTP head. Set {off} in --speculative-config."
        )
