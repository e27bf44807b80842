"""The tiled layout in which the NPU's matrix units read int8 weights fastest."""

import torch_npu
from torch import Tensor, nn

_FRACTAL_NZ = 29


def to_nz(weight: Tensor) -> Tensor:
    """From a checkpoint's [..., outputs, inputs] to the operators' [..., inputs, outputs].

    Only the int8 matmuls can read the result, and only whole: never slice it.
    """
    # Without this, torch_npu would warn and leave the weight in plain rows.
    torch_npu.npu.config.allow_internal_format = True
    tiled: Tensor = torch_npu.npu_format_cast(weight.mT.contiguous(), _FRACTAL_NZ)
    # Left on, it would send a vision tower's convolutions to CANN's old compiler.
    torch_npu.npu.config.allow_internal_format = False
    return tiled


def store(layer: nn.Module, name: str, tensor: Tensor) -> None:
    """vLLM's `replace_parameter` would copy an NZ tensor into the old parameter's plain rows."""
    setattr(layer, name, nn.Parameter(tensor, requires_grad=False))
