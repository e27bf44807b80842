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
