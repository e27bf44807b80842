"""Rounding to int8, and matmuls with int8 weights and a scale for each output."""

import torch
from torch import Tensor

from vllm_accel.simulator.matmul import in_fp32
from vllm_accel.simulator.operators.rules import FLOATS, HALVES, Rules, dtype_of, is_dense

_RULES = Rules("npu_weight_quant_batchmatmul")
_QUANT_MATMUL = Rules("npu_quant_matmul")
_DYNAMIC_QUANT = Rules("npu_dynamic_quant")
_QUANTIZE = Rules("npu_quantize")
_NORM_QUANT = Rules("npu_add_rms_norm_quant")
_MAX_SIDE = 65_535
# For each type of input, the types of the scales and of the zero points.
_NORM_QUANT_TYPES = {
    torch.float16: (torch.float32, torch.int32),
    torch.bfloat16: (torch.bfloat16, torch.bfloat16),
}


def scale_values(scale: Tensor) -> Tensor:
    """An int64 scale has a float32 in its low half."""
    return scale.to(torch.int32).view(torch.float32) if scale.dtype == torch.int64 else scale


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
    return (in_fp32(x, weight) * scale).to(x.dtype)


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
    rules.dtype([torch.int8], x1=x1, x2=x2)
    rules.simulated(
        result != torch.int32 and (result in HALVES or pertoken_scale is not None),
        "an integer result",
    )
    rules.require(result in HALVES, "`pertoken_scale` needs a 16-bit `output_dtype`")
    scales, biases = [torch.float32], [torch.int32]
    if result == torch.bfloat16:
        scales, biases = [*scales, result], [*biases, torch.float32, result]
    elif pertoken_scale is None:
        scales.append(torch.int64)
    else:
        biases.append(torch.float32)
    rules.dtype(scales, scale=scale)
    rules.require(x1.size(1) == len(x2), "`x1` must be [M, K] and `x2` [K, N]")
    rules.require(x1.numel() and x2.numel(), "no tensor may be empty")
    rules.require(max(x2.shape) <= _MAX_SIDE, f"K and N must be at most {_MAX_SIDE}")
    rules.require(scale.shape in ((1,), x2.shape[1:]), "`scale` must be [1] or [N]")
    if pertoken_scale is not None:
        rules.dtype([torch.float32], pertoken_scale=pertoken_scale)
        rules.require(pertoken_scale.shape == x1.shape[:1], "`pertoken_scale` must be [M]")
    if bias is not None:
        rules.dtype(biases, bias=bias)
        rules.require(bias.shape == x2.shape[1:], "`bias` must be [N]")


def quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    **_: object,
) -> Tensor:
    product = x1.float() @ x2.float()
    if bias is not None and bias.dtype == torch.int32:  # this kind comes before the scales
        product, bias = product + bias, None
    product *= scale_values(scale)
    if pertoken_scale is not None:
        product *= pertoken_scale[:, None]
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
    rules.simulated(dtype_of(dtype) == torch.qint8, "any `dtype` but qint8")
    rules.dtype(FLOATS, input=x)
    if div_mode:
        rules.simulated(zero_points is None, "`zero_points` with `div_mode`")
        rules.dtype([torch.float32, torch.bfloat16], scales=scales)
    else:
        rules.simulated(axis == -1, "a multiplication along another `axis` than -1")
        rules.dtype([x.dtype], scales=scales)
        alike = zero_points is None or (zero_points.dtype, zero_points.shape) == (
            x.dtype,
            scales.shape,
        )
        rules.require(alike, "`zero_points` must have the type and shape of `scales`")
    rules.require(scales.shape == (x.size(axis),), "`scales` must be as long as `axis`")


def quantize(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: int,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    values = x.float().movedim(axis, -1)
    values = values / scales if div_mode else values * scales
    return _round(values if zero_points is None else values + zero_points).movedim(-1, axis)


def check_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    *second: Tensor | None,
    epsilon: float = 1e-6,
    **others: object,
) -> None:
    rules = _NORM_QUANT
    rules.no_others(others)
    rules.simulated(not second and gamma.dim() == 1, "a second result, or a norm over several axes")
    rules.dtype(HALVES, x1=x1)
    rules.dtype([x1.dtype], x2=x2, gamma=gamma, **({} if beta is None else {"beta": beta}))
    scale_type, zero_point_type = _NORM_QUANT_TYPES[x1.dtype]
    rules.dtype([scale_type], scales1=scales1)
    if zero_points1 is not None:
        rules.dtype([zero_point_type], zero_points1=zero_points1)
    vectors = (v for v in (gamma, scales1, zero_points1, beta) if v is not None)
    rules.require(
        x1.shape == x2.shape and all(vector.shape == x1.shape[-1:] for vector in vectors),
        "`x2` must have the shape of `x1`, and the other tensors that of its last axis",
    )


def add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    total = x1.float() + x2
    normed = torch.rms_norm(total, gamma.shape, gamma.float(), epsilon)
    codes = quantize(normed if beta is None else normed + beta, scales1, zero_points1, 0, -1)
    return codes, torch.zeros_like(codes), total


def _round(values: Tensor) -> Tensor:
    return values.nan_to_num_().round_().clamp_(-128, 127)
