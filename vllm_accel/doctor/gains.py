"""Says of each gain whether an engine would get it, as far as its configuration tells."""

from collections.abc import Iterator

import torch
from vllm import envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.attention.selector import get_attn_backend

from vllm_accel.backends.base import current_backend
from vllm_accel.config import gains, lean, replayssm
from vllm_accel.config.capacity import has_delta_net
from vllm_accel.config.gains import Feature, Gain, Settings, obstacles
from vllm_accel.config.lookup import LOOKUP
from vllm_accel.config.options import ADDITIONAL, SPECULATION, SpeculationOptions
from vllm_accel.doctor.report import Verdict

_USE_AUTO = f'Use "method": "auto" in {SPECULATION}.'


class _Undecided(Exception):
    """Only a loaded model can tell. It holds the reason."""


def judge_gains(config: VllmConfig) -> list[Verdict]:
    fast_path = _fast_path(config)
    return [
        fast_path,
        _fused_pass(config),
        _trees(config, fast_path),
        _lean_drafter(config),
        _lookup(config),
        _automatic_depth(config),
        *_successors(config),
        *_replayssm(config),
    ]


def _off_with(name: str, features: list[Feature]) -> Verdict | None:
    if not features:
        return None
    reasons = (f"with {feature.name} ({feature.reason})" for feature in features)
    cures = dict.fromkeys(feature.cure for feature in features)
    return Verdict(name, "off", "; ".join(reasons), " ".join(cures))


def _ruled_out(name: str, gain: Gain, config: VllmConfig) -> Verdict | None:
    return _off_with(name, obstacles(gain, Settings.of(config)))


def _fast_path(config: VllmConfig) -> Verdict:
    name = "fast path"
    if verdict := _ruled_out(name, Gain.FAST_PATH, config):
        return verdict
    try:
        if verdict := _off_with(name, list(dict.fromkeys(_host_planned_attention(config)))):
            return verdict
        _require_plain_models(config)
    except _Undecided as reason:
        return Verdict(name, "start-up", str(reason))
    return Verdict(name, "on")


def _host_planned_attention(config: VllmConfig) -> Iterator[Feature]:
    backend = current_backend()
    if not backend.capabilities.known_to_vllm:  # so its attention is ours
        return
    for attention in _attention_backends(config):
        name, builder = attention.get_name(), attention.get_builder_cls()
        refused = config.attention_config.use_trtllm_attention is False or envs.VLLM_BATCH_INVARIANT
        if name == "FLASHINFER" and current_platform.has_device_capability(90) and not refused:
            raise _Undecided(
                "FlashInfer needs its trtllm-gen or XQA kernels for it, which vLLM takes only if "
                "flashinfer-cubin is installed or NVIDIA's server answers"
            )
        # Making a builder takes a device, and its class is enough for the other backends.
        if not backend.can_capture_metadata(builder.__new__(builder)):
            yield gains.HOST_PLANNED_ATTENTION.named(f"attention backend {name}")


def _attention_backends(config: VllmConfig) -> Iterator[type[AttentionBackend]]:
    """The one that is named for the drafter, and the one that vLLM would take for the target."""
    model, speculation = config.model_config, config.speculative_config
    assert isinstance(model.dtype, torch.dtype)
    text = model.hf_text_config.to_dict()
    has_sinks = text["model_type"] == "gpt_oss" or any("sink" in key and text[key] for key in text)
    if has_sinks and config.attention_config.backend is None:
        raise _Undecided("vLLM chooses the backend for attention sinks as it builds the model")
    try:
        if speculation is not None and speculation.attention_backend is not None:
            yield speculation.attention_backend.get_class()
        with set_current_vllm_config(config):
            chosen = get_attn_backend(
                model.get_head_size(),
                model.dtype,
                config.cache_config.cache_dtype,
                use_mla=model.use_mla,
                use_sparse=model.use_mla and "index_topk" in text,
                num_heads=model.get_num_attention_heads(config.parallel_config),
            )
    except Exception as error:  # A backend's module may need its library, or a device.
        cause = str(error).partition("\n")[0][:200]
        raise _Undecided(f"vLLM's attention backend cannot be foreseen ({cause})") from error
    yield chosen


def _require_plain_models(config: VllmConfig) -> None:
    model, speculation = config.model_config, config.speculative_config
    if (model.is_hybrid or model.is_attention_free) and not has_delta_net(model):
        raise _Undecided("its recurrent layers are not Gated DeltaNet")
    parallel = config.parallel_config
    exchanges_tokens = model.is_moe and parallel.data_parallel_size > 1
    if exchanges_tokens and parallel.all2all_backend != "allgather_reducescatter":
        raise _Undecided("this --all2all-backend may detect faults in every step")
    if gains.has_own_block_class(speculation):
        raise _Undecided("this block drafter has a class of its own")
    try:
        has_own_state = hasattr(get_model_cls(model), "get_model_state_cls")
    except Exception as error:  # Its module may need a device.
        raise _Undecided("the model's class cannot be imported here") from error
    if has_own_state or model.is_encoder_decoder:
        raise _Undecided("the model prepares its own inputs")


def _fused_pass(config: VllmConfig) -> Verdict:
    name = "fused pass"
    if current_backend().fused_pass() is None:
        return Verdict(name, "off", "this device has no kernels for it", "It needs a GPU.")
    if not SpeculationOptions.of(config).fused_target:
        return Verdict(name, "off", "fused_target is false", f"Remove it from {ADDITIONAL}.")
    return _ruled_out(name, Gain.FUSED_PASS, config) or Verdict(
        name, "start-up", "it is used where it covers the model's layers and is timed as faster"
    )


def _trees(config: VllmConfig, fast_path: Verdict) -> Verdict:
    name, options = "draft trees", SpeculationOptions.of(config)
    if verdict := _ruled_out(name, Gain.TREES, config):
        return verdict
    if fast_path.state == "off":
        return Verdict(name, "off", "without the fast path", fast_path.cure)
    depth, nodes = config.num_speculative_tokens, options.tree_nodes
    cure = f'Set "tree_nodes" above {depth} in {SPECULATION}.'
    if nodes is not None and nodes <= depth:
        return Verdict(name, "off", f"tree_nodes is {nodes}", cure)
    by_default = current_backend().capabilities.trees_by_default
    if nodes is None and not (by_default and options.auto_depth):
        return Verdict(name, "off", "not asked for", _USE_AUTO if by_default else cure)
    return Verdict(
        name,
        "start-up",
        "attention must take a tree's mask, and the pass's time must let a tree pay",
    )


def _switch(name: str, key: str, gain: Gain, config: VllmConfig) -> Verdict:
    if verdict := _ruled_out(name, gain, config):
        return verdict
    if getattr(SpeculationOptions.of(config), key):
        return Verdict(name, "on")
    return Verdict(name, "off", "not asked for", f'Set "{key}": true in {SPECULATION}.')


def _lean_drafter(config: VllmConfig) -> Verdict:
    name, speculation = "lean drafter", config.speculative_config
    if speculation is not None and speculation.custom_method == LOOKUP:
        return Verdict(name, "off", "with lookup alone", f'Give a "model" in {SPECULATION}.')
    if verdict := _ruled_out(name, Gain.LEAN_DRAFTER, config):
        return verdict
    options = SpeculationOptions.of(config)
    if options.lean_drafter:
        return Verdict(name, "on")
    if options.auto_method or not (feature := lean.default_obstacle(config)):
        return Verdict(name, "off", "lean_drafter is false", lean.TURN_ON)
    return Verdict(name, "off", f"by default with {feature.name} ({feature.reason})", lean.TURN_ON)


def _lookup(config: VllmConfig) -> Verdict:
    return _switch("lookup", "lookup", Gain.LOOKUP, config)


def _successors(config: VllmConfig) -> Iterator[Verdict]:
    """The table stands in for a drafter, so an engine that has one does not lack it."""
    speculation = config.speculative_config
    if speculation is None or speculation.custom_method != LOOKUP:
        return
    verdict = _switch("successors", "successors", Gain.SUCCESSORS, config)
    try:
        if verdict.state == "on":
            _require_plain_models(config)
    except _Undecided as reason:
        verdict = Verdict(verdict.name, "start-up", str(reason))
    yield verdict


def _replayssm(config: VllmConfig) -> Iterator[Verdict]:
    name = "ReplaySSM"
    if config.speculative_config is None or not has_delta_net(config.model_config):
        return
    if config.cache_config.use_replayssm:
        yield Verdict(name, "on")
        return
    cure = f"Remove {replayssm.TURN_OFF}, and replayssm from {ADDITIONAL}."
    yield _ruled_out(name, Gain.REPLAYSSM, config) or Verdict(name, "off", "it is turned off", cure)


def _automatic_depth(config: VllmConfig) -> Verdict:
    name = "automatic depth"
    if SpeculationOptions.of(config).auto_depth:
        return Verdict(name, "on")
    return _ruled_out(name, Gain.AUTO_DEPTH, config) or Verdict(
        name, "off", "with a fixed method", _USE_AUTO
    )
