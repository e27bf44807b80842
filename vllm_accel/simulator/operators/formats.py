"""The NZ format. torch_npu's storage carries the tag, and the simulator does not tile the data.

It inverts every bit instead. So, as on a device, a reader that does not know the format gets
wrong values.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_accel.simulator.dispatch import DeviceOperator
from vllm_accel.simulator.operators.rules import Rules
from vllm_accel.simulator.tensors import tensors_in

_CAST = Rules("npu_format_cast", beta=True)
_FRACTAL_NZ = 29


def is_nz(tensor: Tensor) -> bool:
    return bool(torch_npu.get_npu_format(tensor) == _FRACTAL_NZ)


def format_cast(tensor: Tensor, acl_format: int, **others: object) -> Tensor:
    _CAST.no_others(others)
    to_nz = acl_format == _FRACTAL_NZ and not is_nz(tensor)
    _CAST.simulated(to_nz and tensor.dtype == torch.int8, "any cast but that of int8 to NZ")
    _CAST.contiguous(input=tensor)
    cast: Tensor = torch_npu.empty_with_format(
        tensor.shape, dtype=tensor.dtype, device=tensor.device, acl_format=acl_format
    )
    # Unless `allow_internal_format` is set, torch_npu warns and makes a plain tensor.
    return cast.copy_(~tensor if is_nz(cast) else tensor)


class WeightOperator:
    """An operator whose second argument is a weight, or a list of one, that may be in NZ."""

    def __init__(
        self,
        op: torch._ops.OpOverload,
        compute: Callable[..., Any],
        check: Callable[..., None],
        int8_needs_nz: bool,
    ) -> None:
        def compute_from_nz(x: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
            plain = [~weight[0]] if isinstance(weight, list) else ~weight
            return compute(x, plain, *args, **kwargs)

        self._rules, self._int8_needs_nz = Rules(op.name().partition("::")[2]), int8_needs_nz
        self._plain = DeviceOperator(op, compute, check)
        self._nz = DeviceOperator(op, compute_from_nz, check)

    def __call__(self, x: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
        first = tensors_in(weight)[0]
        if not is_nz(first):
            fits = not self._int8_needs_nz or first.dtype != torch.int8
            self._rules.require(fits, "an int8 `weight` must be in the NZ format")
            return self._plain(x, weight, *args, **kwargs)
        whole = first.is_contiguous() and not first.storage_offset()
        _CAST.require(whole, "a weight in NZ must not be sliced or transposed")
        return self._nz(x, weight, *args, **kwargs)
