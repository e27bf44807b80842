"""Finds the features of `config/gains.py` that only a loaded model shows."""

from collections.abc import Iterator

from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.utils import AttentionGroup, groups_with_metadata_builders

from vllm_accel.config import gains
from vllm_accel.config.gains import Feature, Gain, Settings
from vllm_accel.worker.v2.runner_state import RunnerState
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator


def obstacle(runner: RunnerState, gain: Gain) -> Feature | None:
    """The first feature that rules out `gain`.

    Call it once the KV cache exists, and for the fast path once the drafter is captured.
    """
    if feature := gains.first_obstacle(gain, Settings.of(runner.vllm_config)):
        return feature
    return next((each for each in _found(runner, gain) if gain in each.rules_out), None)


def _found(runner: RunnerState, gain: Gain) -> Iterator[Feature]:
    if runner.check_ep_fault:
        yield gains.EXPERT_FAULTS
    if type(runner.model_state) not in (DefaultModelState, MambaHybridModelState):
        yield gains.MODEL_STATE.named(f"model state {type(runner.model_state).__name__}")
    if type(runner.sampler) is not Sampler:
        yield gains.OWN_SAMPLER.named(f"sampler {type(runner.sampler).__name__}")
    if not runner.cudagraph_manager.shapes():
        yield gains.NO_DECODE_GRAPHS
    speculator = runner.accel_speculator
    if runner.speculative_config is not None and speculator is None:
        yield gains.FOREIGN_SPECULATOR
    if gain is Gain.FAST_PATH and speculator and (reason := speculator.fallback_reason()):
        yield gains.UNCAPTURED_DRAFTER.named(reason)

    target_groups = _with_builders(runner.attn_groups)
    # FlashInfer answers only while the KV cache is set up, when vLLM has a current configuration.
    for group in target_groups if gain is Gain.MIXED_FULL_GRAPHS else ():
        builder = type(group.get_metadata_builder())
        support = builder.get_cudagraph_support(runner.vllm_config, group.kv_cache_spec)
        if support != AttentionCGSupport.ALWAYS:
            yield gains.DECODE_ONLY_ATTENTION
    for group in target_groups + _with_builders(
        speculator.attention_groups() if speculator else []
    ):
        if not runner.context.backend.can_capture_metadata(group.get_metadata_builder()):
            yield gains.HOST_PLANNED_ATTENTION.named(
                f"attention backend {group.backend.get_name()}"
            )
    if gain is Gain.TREES and speculator is not None:
        if reason := speculator.no_trees_reason():
            yield gains.CHAIN_DRAFTER.named(reason)
        yield from map(gains.UNMASKED_ATTENTION.named, _unmasked_attention(runner, speculator))


def _with_builders(rows: list[list[AttentionGroup]]) -> list[AttentionGroup]:
    return [group for row in rows for group in groups_with_metadata_builders(row)]


def _unmasked_attention(runner: RunnerState, speculator: AccelSpeculator) -> Iterator[str]:
    """What keeps the layers that see a tree from attending by its mask."""
    names = {name for group in runner.kv_cache_config.kv_cache_groups for name in group.layer_names}
    target_names = names - speculator.attention_layer_names()
    layouts = set()
    for name in sorted(target_names | (names & speculator.tree_masked_layer_names())):
        layer = runner.compilation_config.static_forward_context[name]
        if not isinstance(layer, Attention):
            yield "latent attention"
        elif layer.attn_backend.forward_includes_kv_cache_update:
            yield "attention that writes its own cache"
        elif reason := runner.context.backend.tree_attention_unsupported_reason(layer):
            yield reason
        elif name in target_names:
            layouts.add((layer.kv_cache.shape[1:], layer.kv_cache.stride()))
    if len(layouts) != 1:
        yield "attention layers of several sizes"
