"""PyTorch's ordinary operators, and the smallest Triton kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional
from vllm.triton_utils import tl, triton

from vllm_accel.selftest.compare import (
    DTYPES,
    capture,
    case,
    expect_close,
    expect_equal,
    expect_rows_close,
    normal,
)
from vllm_accel.selftest.registry import check

# Each takes float32 values [8, 8] with no ties, and a permutation [8] in int64.
_OPERATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "argmax": lambda x, order: x.argmax(1),
    "topk": lambda x, order: x.topk(3).indices,
    "sort": lambda x, order: x.sort(1).values,
    "softmax and cumsum": lambda x, order: x.softmax(1).cumsum(1),
    "log_softmax": lambda x, order: x.log_softmax(1),
    "embedding": lambda x, order: functional.embedding(order.int(), x.bfloat16()),
    "index": lambda x, order: x[order],
    "index_select": lambda x, order: x.half().index_select(1, order),
    "index_fill": lambda x, order: x.clone().index_fill_(0, order[:2], 0),
    "index_copy": lambda x, order: x.clone().index_copy_(0, order, x),
    "gather": lambda x, order: x.gather(1, order[:, None]),
    "scatter": lambda x, order: x.clone().scatter_(1, order[:, None], x[:, :1]),
    "scatter_add": lambda x, order: x.clone().scatter_add_(1, order[:, None], x[:, :1]),
    "masked_fill": lambda x, order: x.masked_fill(order < 3, -torch.inf),
    "where": lambda x, order: torch.where(order > 4, order, -1),
    "nan_to_num": lambda x, order: (x / (order - 3)).nan_to_num(0, 1, -1),
    "int64 clamp and mask": lambda x, order: (order - 2).clamp(min=0) & -4,
    "int32 cumsum": lambda x, order: order.int().cumsum(0, dtype=torch.int32),
    "cat and repeat": lambda x, order: torch.cat([order, order.flip(0)]).repeat(2),
}


@check("every model, or its graphs")
def torch_operators(device: torch.device) -> None:
    """In graphs, because an operator that falls back to the CPU cannot be captured."""
    inputs = torch.zeros(8, 8, device=device), torch.arange(8, device=device)
    for name, operator in _OPERATORS.items():
        with case(name):
            graph, result = capture(partial(operator, *inputs))
            values = torch.randn(8, 8), torch.randperm(8)
            for held, new in zip(inputs, values, strict=True):
                held.copy_(new)
            graph.replay()
            expect_close(result, operator(*values), atol=1e-3, rtol=1e-3)


@check("every model")
def linear(device: torch.device) -> None:
    for dtype in DTYPES:
        operands = [normal(*shape, dtype=dtype) for shape in ((5, 576), (200, 576), (200,))]
        with case(dtype):
            actual = functional.linear(*(operand.to(device) for operand in operands))
            expect_rows_close(actual, functional.linear(*(x.float() for x in operands)), 0.01)


@triton.jit
def _add_one_kernel(values_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(values_ptr + offsets, offsets < count)
    tl.store(values_ptr + offsets, values + 1, offsets < count)


def add_one(values: Tensor) -> None:
    """In place, with a Triton kernel."""
    _add_one_kernel[(triton.cdiv(len(values), 128),)](values, len(values), BLOCK=128)


@check("every model, as inputs and sampling are Triton kernels")
def triton_kernel(device: torch.device) -> None:
    values = torch.arange(256, dtype=torch.int32, device=device)
    add_one(values[:200])
    expect_equal(values, torch.arange(256) + (torch.arange(256) < 200))
