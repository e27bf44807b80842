"""Puts our speculator in the place of the one that vLLM has built."""

from pkgutil import resolve_name

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.compilation.manager import GraphContext, RoleGraphManager
from vllm_accel.config.drafter_kinds import kind_of
from vllm_accel.observability.counters import StepCounters
from vllm_accel.worker.v2.spec_decode.block.speculator import AccelDFlashSpeculator
from vllm_accel.worker.v2.spec_decode.draft_model import DraftModelOnHostLengths
from vllm_accel.worker.v2.spec_decode.speculator import AccelARSpeculator
from vllm_accel.worker.v2.spec_decode.with_model import ModelSpeculator


def build_speculator(
    stock: BaseSpeculator | None,
    config: VllmConfig,
    device: torch.device,
    req_states: RequestState,
    context: GraphContext,
    counters: StepCounters,
) -> BaseSpeculator | None:
    """Ours, or `stock` if we have none for its kind of drafter."""
    if stock is None or config.speculative_config is None:
        return stock
    if kind := kind_of(config.speculative_config):
        ours: type[ModelSpeculator] = resolve_name(kind.speculator)
        return ours(config, device, req_states, context, counters)
    if type(stock) is StandaloneARSpeculator and context.backend.capabilities.host_lengths:
        return DraftModelOnHostLengths(config, device, context)
    return stock


def graph_managers(speculator: BaseSpeculator | None) -> list[RoleGraphManager]:
    """Our managers that serve its steps off the fast path."""
    if isinstance(speculator, AccelDFlashSpeculator):
        return [speculator.query_cudagraph_manager]
    if not isinstance(speculator, AccelARSpeculator | DraftModelOnHostLengths):
        return []
    if speculator.num_speculative_steps == 1:  # Draft prefill gives the first draft.
        return [speculator.prefill_cudagraph_manager]
    return [speculator.prefill_cudagraph_manager, speculator.decode_cudagraph_manager]
