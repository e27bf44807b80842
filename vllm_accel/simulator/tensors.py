"""How a kernel sees its arguments: device tensors by address, host values frozen at launch."""

import functools
from typing import Any

import torch

from vllm_accel.simulator.errors import SimulatorError

CPU = torch.device("cpu")
META = torch.device("meta")
MISSING_DTYPES = frozenset(
    {
        torch.float64,
        torch.complex128,
        torch.float8_e4m3fn,
        torch.float8_e4m3fnuz,
        torch.float8_e5m2,
        torch.float8_e5m2fnuz,
        torch.float8_e8m0fnu,
    }
)


def on_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype in MISSING_DTYPES:
        raise SimulatorError(f"Atlas A2 and A3 devices cannot compute in {dtype}.")


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over a device tensor's memory.

    It does not keep that memory alive, so a block that is freed and reused while a kernel still
    points to it is overwritten, as on a device.
    """
    return _view(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


@functools.lru_cache(maxsize=1 << 15)
def _view(
    address: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...]
) -> torch.Tensor:
    check_dtype(dtype)
    with torch.inference_mode():
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=CPU)
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        storage = torch._C._construct_storage_from_data_pointer(address, CPU, span * dtype.itemsize)
        return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, shape, strides)


def freeze(value: Any) -> Any:
    """An operator's argument, as its CPU kernel will get it however much later it runs."""
    if isinstance(value, torch.Tensor):
        return value.clone() if value.is_cpu else alias(value)
    if isinstance(value, list | tuple):
        return [freeze(item) for item in value]
    if isinstance(value, torch.Generator):
        return None
    return CPU if isinstance(value, torch.device) else value


def to_meta(value: Any) -> Any:
    """An operator's argument, for working out the shapes of its results."""
    if isinstance(value, torch.Tensor):
        if value.is_cpu and not value.dim():
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    if isinstance(value, list | tuple):
        return [to_meta(item) for item in value]
    if isinstance(value, torch.Generator):
        return None
    return META if isinstance(value, torch.device) else value


def describe(value: Any) -> tuple[object, ...]:
    """Everything about an argument that the shapes and dtypes of the results can depend on."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.get_device()
    if isinstance(value, list | tuple):
        return tuple(map(describe, value))
    return type(value), None if isinstance(value, torch.Generator) else value


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []
