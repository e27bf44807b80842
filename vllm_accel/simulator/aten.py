"""PyTorch's own operators on the simulated device: each one that torch_npu gives a kernel."""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu

from vllm_accel.simulator import matmul, runtime
from vllm_accel.simulator.dispatch import DeviceOperator
from vllm_accel.simulator.tensors import alias, on_npu

# torch_npu's own code serves these: they handle memory, or end in `copy_`.
_KEPT = frozenset(
    {
        "_copy_from",
        "_copy_from_and_resize",
        "_pin_memory",
        "_to_copy",
        "empty",
        "empty_like",
        "empty_strided",
        "empty_with_format",
        "is_pinned",
        "is_set_to",
        "record_stream",
        "resize_",
        "resize_as_",
        "set_",
    }
)

_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    own: dict[str, Callable[..., object]] = {
        "copy_": _copy,
        "_local_scalar_dense": _item,
        "zeros": _zeros,
    }
    cheaper: dict[str, Callable[..., object]] = {
        "matmul": matmul.matmul,
        "mm": matmul.matmul,
        "zero_": _zero_memory,
    }
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, name = qualified.partition("::")
        base, _, overload = name.partition(".")
        if namespace != "aten" or base in _KEPT:
            continue
        op = getattr(getattr(torch.ops.aten, base, None), overload or "default", None)
        if op is not None and not op.is_view and torch.Tag.inplace_view not in op.tags:
            _library.impl(
                name, own.get(name) or DeviceOperator(op, cheaper.get(name)), "PrivateUse1"
            )


def _copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    to, from_ = (alias(tensor) if on_npu(tensor) else tensor for tensor in (target, source))
    devices = {tensor.get_device() for tensor in (target, source) if on_npu(tensor)}
    device = min(devices)
    host = next((tensor for tensor in (target, source) if not on_npu(tensor)), None)
    if host is None and len(devices) == 1:
        runtime.launch("aten::copy_", lambda: to.copy_(from_), device)
    elif non_blocking and host is not None and host.is_pinned():
        # Pinned memory is read or written when the stream gets there, and not before.
        runtime.launch("aten::copy_", lambda: to.copy_(from_), device, is_copy=True)
    elif non_blocking and host is source and not torch_npu.npu.is_current_stream_capturing():
        staged = source.clone()
        runtime.launch("aten::copy_", lambda: to.copy_(staged), device, is_copy=True)
    else:
        for device in devices:
            runtime.wait_for_stream(device)
        with torch.inference_mode():
            to.copy_(from_)
    return target


def _item(tensor: torch.Tensor) -> object:
    runtime.wait_for_stream(tensor.get_device())
    return alias(tensor).item()


def _zeros(size: list[int], **options: Any) -> torch.Tensor:
    return torch.empty(size, **options).zero_()


def _zero_memory(tensor: torch.Tensor) -> None:
    if tensor.is_contiguous() and tensor.nbytes >= 1 << 20:
        runtime.acl.simZero(tensor.data_ptr(), tensor.nbytes)
    else:
        tensor.zero_()
