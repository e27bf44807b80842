"""Patches of vLLM's drafter models."""

from collections.abc import Iterable, Iterator
from functools import cache
from pkgutil import resolve_name
from typing import Any

import torch

_Weights = Iterable[tuple[str, torch.Tensor]]
_EAGLE_MODELS = (
    "llama_eagle:LlamaModel",
    "llama_eagle3:LlamaModel",
    "qwen3_eagle3:Qwen3Eagle3Model",
)


@cache
def load_eagle_fc_bias() -> None:
    """Give an EAGLE drafter's `fc` a bias if its checkpoint has one, as the first ones do.

    vLLM builds the layer without, and its loader skips any bias that has no place. This can go
    when the layer follows the checkpoint.
    """
    for name in _EAGLE_MODELS:
        _load_fc_bias(resolve_name(f"vllm.model_executor.models.{name}"))


def _load_fc_bias(model_class: Any) -> None:
    load = model_class.load_weights

    def load_with_bias(model: Any, weights: _Weights) -> set[str]:
        def adding_bias() -> Iterator[tuple[str, torch.Tensor]]:
            for name, weight in weights:
                if name != "fc.bias":
                    yield name, weight
                elif model.fc.bias is None:
                    device = next(model.fc.parameters()).device
                    bias = weight.to(device, model.fc.params_dtype, copy=True)
                    model.fc.bias = torch.nn.Parameter(bias, requires_grad=False)
                else:  # an update of the weights
                    yield name, weight

        return load(model, adding_bias())

    model_class.load_weights = load_with_bias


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
