"""Gives the drafter's own linear layers a low-precision copy of their weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from vllm_accel.backends.low_precision import LowPrecisionMatmul

# A router is tiny, and its errors send tokens to other experts.
_ROUTERS = ("gate", "router", "shared_expert_gate")
# These take in the target's hidden states. At 4 bits, `fc` alone loses more acceptance than all
# other layers together.
_INPUT_PROJECTIONS = ("fc", "eh_proj", "input_proj")


class LeanLinearMethod(UnquantizedLinearMethod):
    """The layer keeps its weight, so it loads and reloads as before, and prompts can use it."""

    def __init__(self, matmul: LowPrecisionMatmul) -> None:
        super().__init__()
        self.matmul = matmul

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        output = self.matmul(x.reshape(-1, x.shape[-1]), layer.weight)
        output = output.view(*x.shape[:-1], output.shape[1])
        return output if bias is None else output + bias


class LeanLinear(nn.Linear):
    """Takes the place of torch's own layer, which has no method to exchange."""

    def __init__(self, original: nn.Linear, matmul: LowPrecisionMatmul) -> None:
        super().__init__(original.in_features, original.out_features, device="meta")
        self.weight, self.bias = original.weight, original.bias
        self.lean_method = LeanLinearMethod(matmul)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.lean_method.apply(self, input, self.bias)


def quantise_layers(
    drafter: nn.Module, target: nn.Module, matmul: type[LowPrecisionMatmul]
) -> dict[str, str | None]:
    """For each linear layer, the reason that it was left alone, or None if it was not."""
    plain = _quantise_plain_projections(drafter, matmul)
    return plain | _quantise_vllm_layers(drafter, target, matmul)


def _quantise_plain_projections(
    drafter: nn.Module, matmul: type[LowPrecisionMatmul]
) -> dict[str, str | None]:
    """DeepSeek's `eh_proj` is torch's own layer, which no checkpoint's scheme can quantise."""
    reasons: dict[str, str | None] = {}
    for name, layer in list(drafter.named_modules()):
        if type(layer) is nn.Linear and name.rpartition(".")[2] in _INPUT_PROJECTIONS:
            reasons[name] = matmul.unsupported_reason(layer.in_features, layer.weight.dtype)
            if reasons[name] is None:
                drafter.set_submodule(name, LeanLinear(layer, matmul(layer.weight, True)))
    return reasons


def _quantise_vllm_layers(
    drafter: nn.Module, target: nn.Module, matmul: type[LowPrecisionMatmul]
) -> dict[str, str | None]:
    layers: dict[str, Any] = {
        name: m for name, m in drafter.named_modules() if isinstance(m, LinearBase)
    }
    # Whoever quantised a drafter chose which of its layers to spare.
    if not all(isinstance(m.quant_method, UnquantizedLinearMethod) for m in layers.values()):
        return dict.fromkeys(layers, "the drafter is quantised already")
    shared = {weight.untyped_storage().data_ptr() for weight in target.parameters()}
    reasons: dict[str, str | None] = {}
    for name, layer in layers.items():
        weight, kind = layer.weight, name.rpartition(".")[2]
        if weight.untyped_storage().data_ptr() in shared:
            reasons[name] = "shared with the target"
        elif kind in _ROUTERS:
            reasons[name] = "a router"
        elif getattr(layer, "is_mla_kv_b_proj", False):
            reasons[name] = "latent attention reads its weight"
        elif type(layer.quant_method) is not UnquantizedLinearMethod or weight.dim() != 2:
            reasons[name] = "it has its own kernel"
        else:
            reasons[name] = matmul.unsupported_reason(weight.shape[1], weight.dtype)
        if reasons[name] is None:
            layer.quant_method = LeanLinearMethod(matmul(weight, kind in _INPUT_PROJECTIONS))
    experts = (name for name, m in drafter.named_modules() if isinstance(m, RoutedExperts))
    return reasons | dict.fromkeys(experts, "routed experts")


@contextmanager
def original_weights(drafter: nn.Module) -> Iterator[None]:
    """Inside this, vLLM's layers are as they were loaded."""
    methods = {layer: getattr(layer, "quant_method", None) for layer in drafter.modules()}
    lean: dict[Any, Any] = {k: m for k, m in methods.items() if isinstance(m, LeanLinearMethod)}
    try:
        for layer in lean:
            layer.quant_method = UnquantizedLinearMethod()
        yield
    finally:
        for layer, method in lean.items():
            layer.quant_method = method


def _copies(drafter: nn.Module) -> Iterator[tuple[LowPrecisionMatmul, Any]]:
    """Each low-precision copy, with its original weight."""
    for layer in drafter.modules():
        method = getattr(layer, "lean_method", None) or getattr(layer, "quant_method", None)
        if isinstance(method, LeanLinearMethod):
            yield method.matmul, layer.weight


def choose_row_limits(drafter: nn.Module) -> None:
    for matmul, weight in _copies(drafter):
        matmul.choose_row_limit(weight)


def refresh_layers(drafter: nn.Module) -> None:
    for matmul, weight in _copies(drafter):
        matmul.load(weight)
