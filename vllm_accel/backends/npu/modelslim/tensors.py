"""Loaders for the tensors that a ModelSlim checkpoint stores in another form than we use."""

from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

import torch
from torch import Tensor, nn

from vllm_accel.errors import AccelError

Loader = Callable[..., bool | None]
# vLLM's loaders take other further arguments for each kind of layer.
_Rest = ParamSpec("_Rest")


def converting(
    loader: Callable[Concatenate[nn.Parameter, Tensor, _Rest], bool | None],
    convert: Callable[[Tensor], Tensor],
) -> Loader:
    """A loader that converts the checkpoint's tensor, and then calls `loader`."""

    @wraps(loader)
    def load(
        param: nn.Parameter, loaded_weight: Tensor, *args: _Rest.args, **kwargs: _Rest.kwargs
    ) -> bool | None:
        return loader(param, convert(loaded_weight), *args, **kwargs)

    return load


def scale_column(scales: Tensor) -> Tensor:
    """Float32 [outputs, 1]. A float16 model's `deq_scale` is int64, and holds a float32's bits."""
    if scales.dtype == torch.int64:
        scales = scales.to(torch.int32).view(torch.float32)
    return scales.reshape(-1, 1)


def _skip(param: nn.Parameter, loaded_weight: Tensor, *_: object, **__: object) -> bool:
    return True


def _require_zeros(param: nn.Parameter, loaded_weight: Tensor, *_: object, **__: object) -> bool:
    if loaded_weight.any():
        raise AccelError(
            "The NPU does not support asymmetric weights, and this checkpoint has a weight_offset "
            "that is not zero. Quantise its weights symmetrically."
        )
    return True


def accept_unused(layer: nn.Module, *names: str) -> None:
    """vLLM's models refuse a tensor that has no parameter, so each gets an empty one."""
    for name in names:
        parameter = nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)
        vars(parameter)["weight_loader"] = _require_zeros if "weight_offset" in name else _skip
        layer.register_parameter(name, parameter)
