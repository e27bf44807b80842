"""npu_weight_quant_batchmatmul: a matmul with int8 weights and a scale for each output."""

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import HALVES, Rules

_RULES = Rules("npu_weight_quant_batchmatmul")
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
        dense = tensor.is_contiguous() or tensor.t().is_contiguous()
        rules.require(dense, f"`{name}` must be contiguous, or the transpose of such a tensor")
    outputs = weight.size(1)
    rules.require(
        scale.shape in ((1,), (1, 1), (outputs,), (1, outputs)),
        "`antiquant_scale` must be [1], [1, 1], [N] or [1, N]",
    )


def matmul(x: Tensor, weight: Tensor, scale: Tensor, *_: object, **__: object) -> Tensor:
    return (x.float() @ weight.float() * scale).to(x.dtype)
