"""Rounding to int8, and matmuls with int8 weights and a scale for each output."""

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import FLOATS, HALVES, Rules, dtype_of, is_dense

_RULES = Rules("npu_weight_quant_batchmatmul")
_QUANT_MATMUL = Rules("npu_quant_matmul")
_DYNAMIC_QUANT = Rules("npu_dynamic_quant")
_QUANTIZE = Rules("npu_quantize")
_MAX_SIDE = 65_535


def check_matmul(x: Tensor, weight: Tensor, scale: Tensor, *rest: object, **named: object) -> None:
    rules = _RULES
    unset = all(not isinstance(value, Tensor) and not value for value in (*rest, *named.values()))
    rules.simulated(unset, "an offset, bias, group or quantised output")
    rules.simulated(weight.dtype != torch.int32, "int4")
    rules.dtype(HALVES, x=x)
    rules.dtype([torch.int8], weight=weight)
    rules.dtype([x.dtype], antiquant_scale=scale)
    rules.require(
        x.dim() == weight.dim() == 2 and x.size(1) == weight.size(0),
        "`x` must be [M, K] and `weight` [K, N]",
    )
    rules.require(x.numel() and weight.numel(), "no tensor may be empty")
    rules.require(max(weight.shape) <= _MAX_SIDE, f"K and N must be at most {_MAX_SIDE}")
    for name, tensor in (("x", x), ("weight", weight)):
        rules.require(
            is_dense(tensor), f"`{name}` must be contiguous, or the transpose of such a tensor"
        )
    outputs = weight.size(1)
    rules.require(
        scale.shape in ((1,), (1, 1), (outputs,), (1, outputs)),
        "`antiquant_scale` must be [1], [1, 1], [N] or [1, N]",
    )


def matmul(x: Tensor, weight: Tensor, scale: Tensor, *_: object, **__: object) -> Tensor:
    return (x.float() @ weight.float() * scale).to(x.dtype)


def check_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    **others: object,
) -> None:
    rules, result = _QUANT_MATMUL, dtype_of(output_dtype)
    rules.simulated(not others, " and ".join(f"`{name}`" for name in others))
    rules.simulated(x1.dim() == x2.dim() == 2 and x1.dtype != torch.int32, "a batch, or int4")
    rules.simulated(pertoken_scale is not None, "a call without `pertoken_scale`")
    assert pertoken_scale is not None
    rules.dtype([torch.int8], x1=x1, x2=x2)
    rules.dtype([torch.float32], pertoken_scale=pertoken_scale)
    rules.require(result in HALVES, "`pertoken_scale` needs a 16-bit `output_dtype`")
    floats = [torch.float32, *[torch.bfloat16] * (result == torch.bfloat16)]
    rules.dtype(floats, scale=scale)
    rules.require(x1.size(1) == len(x2), "`x1` must be [M, K] and `x2` [K, N]")
    rules.require(x1.numel() and x2.numel(), "no tensor may be empty")
    rules.require(max(x2.shape) <= _MAX_SIDE, f"K and N must be at most {_MAX_SIDE}")
    rules.require(scale.shape in ((1,), x2.shape[1:]), "`scale` must be [1] or [N]")
    rules.require(pertoken_scale.shape == x1.shape[:1], "`pertoken_scale` must be [M]")
    if bias is not None:
        rules.simulated(bias.dtype != torch.int32, "an int32 `bias`")
        rules.dtype(floats, bias=bias)
        rules.require(bias.shape == x2.shape[1:], "`bias` must be [N]")


def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor,
    bias: Tensor | None = None,
    **_: object,
) -> Tensor:
    product = x1.float() @ x2.float() * scale * pertoken_scale[:, None]
    return product if bias is None else product + bias


def check_dynamic_quant(x: Tensor, **others: object) -> None:
    rules = _DYNAMIC_QUANT
    rules.simulated(not others, " and ".join(f"`{name}`" for name in others))
    rules.dtype(HALVES, x=x)
    rules.require(x.dim() > 1, "`x` must have at least 2 dimensions")


def dynamic_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.float().abs().amax(-1) / 127
    return _round(x / scale[..., None]), scale


def check_quantize(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: int,
    axis: int = 1,
    div_mode: bool = True,
) -> None:
    rules = _QUANTIZE
    plain = zero_points is None and dtype_of(dtype) == torch.qint8 and div_mode
    rules.simulated(plain, "any but a division into qint8 with no `zero_points`")
    rules.dtype(FLOATS, input=x)
    rules.dtype([torch.float32, torch.bfloat16], scales=scales)
    rules.require(scales.shape == (x.size(axis),), "`scales` must be as long as `axis`")


def quantize(x: Tensor, scales: Tensor, zero_points: None, dtype: int, axis: int = 1) -> Tensor:
    return _round(x.float().movedim(axis, -1) / scales).movedim(-1, axis)


def _round(values: Tensor) -> Tensor:
    return values.nan_to_num_().round_().clamp_(-128, 127)
