"""A repeated Triton operation gives the bits that the interpreter's long way gives."""

import copy

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import interpreter_builder, interpreter_semantic

ROWS = 12


@triton.jit
def mixed(xs, ys, results, limit, CONSTANT: tl.constexpr):
    offsets = tl.arange(0, 8)
    x = tl.load(xs + offsets)
    y = tl.load(ys + offsets, mask=offsets < limit, other=CONSTANT)
    row = results + offsets
    tl.store(row, x * x)  # the same types as the next, and one tensor twice
    tl.store(row + 8, x * tl.load(xs + 7 - offsets))
    tl.store(row + 16, x - y)
    tl.store(row + 24, CONSTANT - x)
    tl.store(row + 32, x / CONSTANT)
    tl.store(row + 40, tl.where(x < y, x, CONSTANT))
    tl.store(row + 48, tl.maximum(x, y))
    tl.store(row + 56, tl.sum((x[:, None] + y[None, :]).to(tl.float32), 1))
    tl.store(row + 64, (x.to(tl.int32) >> 1) ^ (y.to(tl.int64) % 3))
    tl.store(row + 72, tl.full((8,), CONSTANT, tl.float32) + tl.load(ys))
    tl.store(row + 80, tl.full((8,), limit, tl.int32) // 2)
    tl.store(row + 88, -x, mask=(x > y) | ~(y != 2))


@pytest.mark.parametrize("left", [torch.int8, torch.int64, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("right", [torch.int32, torch.float16, torch.float32], ids=str)
def test_operations_repeat_for_new_values_and_not_for_new_constants(monkeypatch, left, right):
    def results():
        torch.manual_seed(0)
        outputs = torch.zeros(6, ROWS * 8, device="npu")
        # 127 - x wraps around in int8, and 127.0 - x does not.
        for limit, constant in enumerate((127, 127, 127.0, 3, 0.0, 127)):
            x, y = (9 * torch.randn(2, 8)).unbind()
            mixed[(1,)](x.to(left).npu(), y.to(right).npu(), outputs[limit], limit + 2, constant)
        return outputs.cpu().view(torch.int32)

    repeated = results()
    # Recipes serve the interpreter's own builder only.
    monkeypatch.setattr(interpreter_semantic, "builder", copy.copy(interpreter_builder))
    assert torch.equal(repeated, results())
