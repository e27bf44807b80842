"""Patches of vLLM's drafter models."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig

_Weights = Iterable[tuple[str, torch.Tensor]]


@cache
def translate_configs_with(translate: Callable[["SpeculativeConfig"], dict[str, Any]]) -> None:
    """Apply the changes that `translate` gives to a drafter's configuration, as vLLM reads it.

    vLLM has no `hf_overrides` for a drafter. This can go when `SpeculativeConfig` takes them.
    """
    from vllm.transformers_utils.configs.speculators import algos
    from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

    config_class: Any = DraftModelSpeculatorConfig
    stock = config_class.draft_hf_overrides.__func__

    def overrides(cls: type, speculation: "SpeculativeConfig") -> Callable[[Any], Any]:
        # It travels to the engine's process with the configuration, so it must pickle.
        return partial(_changed_first, translate(speculation), stock(cls, speculation))

    config_class.draft_hf_overrides = classmethod(overrides)
    # vLLM refuses this type before any override, though its settings are those of EAGLE-3.
    algos.SUPPORTED_SPECULATORS_TYPES["peagle"] = algos.update_eagle3


def _changed_first(changes: dict[str, Any], override: Callable[[Any], Any], config: Any) -> Any:
    for key, value in changes.items():
        section = getattr(config, key, None)
        setattr(config, key, section | value if isinstance(section, dict) else value)
    return override(config)


def load_as_published(drafter: "ModelConfig") -> None:
    """Have a drafter's class take the tensors that trainers write and it has no place for.

    vLLM builds `fc` without the bias of the first EAGLE drafters, and its loader skips that. It
    stops at a `d2t` over the whole vocabulary, which maps each token to itself, and at a DFlash
    drafter's confidence head. This can go when the classes follow their checkpoints.
    """
    from vllm.model_executor.model_loader.utils import get_model_cls

    model_class: Any = get_model_cls(drafter)
    _wrap_loader(model_class)


@cache
def _wrap_loader(model_class: Any) -> None:
    load = model_class.load_weights

    def load_published(model: Any, weights: _Weights) -> Any:
        return load(model, _with_a_place(model, weights))

    model_class.load_weights = load_published


def _with_a_place(model: Any, weights: _Weights) -> Iterator[tuple[str, torch.Tensor]]:
    for name, weight in weights:
        if name == "d2t" and getattr(model, "draft_id_to_target_id", None) is None:
            continue
        if name.startswith("confidence_head.") and not hasattr(model.model, "confidence_head"):
            continue
        fc = getattr(model.model, "fc", None) if name == "fc.bias" else None
        if fc is not None and fc.bias is None:  # After an update of the weights, it has one.
            bias = weight.to(next(fc.parameters()).device, fc.params_dtype, copy=True)
            fc.bias = torch.nn.Parameter(bias, requires_grad=False)
            continue
        yield name, weight


def project_context_with_layers(model: Any) -> None:
    """Have a DFlash model norm and rotate its context's keys with its own layers.

    vLLM calls its CUDA kernels there directly. This can go when it uses its IR operators.
    """
    attentions = [layer.self_attn for layer in model.layers]

    def normalise_keys(keys: torch.Tensor) -> torch.Tensor:  # [layers, tokens, heads, head_size]
        return torch.stack([each.k_norm(k) for each, k in zip(attentions, keys, strict=True)])

    def rotate_keys(keys: torch.Tensor, positions: torch.Tensor) -> None:
        flat = keys.flatten(0, 1).flatten(1)
        rotated, _ = attentions[0].rotary_emb(positions.repeat(len(keys)), flat, flat.clone())
        flat.copy_(rotated)

    model._normalize_context_states = model.hidden_norm.__call__
    model._normalize_context_k = normalise_keys
    model._apply_context_rope = rotate_keys
