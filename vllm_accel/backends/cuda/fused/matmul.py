"""The loop that all four matmuls share, and the kernel for one that is split along its inputs."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.fused_pass import Linear


class Normed(NamedTuple):
    """The output of an RMSNorm, whose rows may still lack their scale."""

    values: torch.Tensor  # [tokens, hidden_size]
    squares: torch.Tensor  # fp32 [parts, Tile.tokens], with no parts if the rows are scaled
    eps: float

    def arguments(self) -> tuple[torch.Tensor, int, float]:
        return self.squares, len(self.squares), self.eps


@triton.jit
def multiply(
    x_ptr,
    weight_ptr,
    rows,  # of the weight, all in range
    tokens,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """fp32 [TOKENS, rows], over this program's split of the inputs."""
    SPAN: tl.constexpr = (INPUTS + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    token = tl.arange(0, TOKENS)
    ROWS: tl.constexpr = rows.shape[0]
    # Hopper's own matrix instruction needs a left operand of 64 rows, and a right one of only 8.
    WEIGHT_LEFT: tl.constexpr = ROWS >= 64
    if LANES > 1:
        # Few rows and few tokens cannot keep every warp busy, so each takes a part of each step.
        column = tl.arange(0, LANES)[:, None, None] * (STEP // LANES) + tl.arange(0, STEP // LANES)
        total = tl.zeros((LANES, ROWS, TOKENS), tl.float32)
    else:
        column = tl.arange(0, STEP)[None, :]
        total = tl.zeros((ROWS, TOKENS) if WEIGHT_LEFT else (TOKENS, ROWS), tl.float32)
    if SPLITS > 1:
        column += tl.program_id(1) * SPAN
    weight_ptr += rows[:, None] * INPUTS + column
    x_ptr += token[:, None] * INPUTS + column
    for start in range(0, SPAN, STEP):
        if SPAN * SPLITS == INPUTS:
            weights = tl.load(weight_ptr + start)
            x = tl.load(x_ptr + start, mask=token[:, None] < tokens, other=0.0)
        else:
            inside = column < INPUTS - start
            weights = tl.load(weight_ptr + start, mask=inside, other=0.0)
            x = tl.load(x_ptr + start, mask=(token[:, None] < tokens) & inside, other=0.0)
        if LANES > 1:
            total = tl.dot(weights, tl.trans(x, 0, 2, 1), total)
        elif WEIGHT_LEFT:
            total = tl.dot(weights, tl.trans(x), total)
        else:
            total = tl.dot(x, tl.trans(weights), total)
    if DEPENDENT:
        gdc_launch_dependents()
    if LANES > 1:
        total = tl.trans(tl.sum(total, 0))
    elif WEIGHT_LEFT:
        total = tl.trans(total)
    return total


@triton.jit
def load_squares(squares_ptr, parts, TOKENS: tl.constexpr):
    """The first of `Normed.squares`. Asked for before `multiply`, they arrive while it runs."""
    PARTS: tl.constexpr = 128 if TOKENS <= 32 else 4096 // TOKENS
    part = tl.arange(0, PARTS)[:, None]
    return tl.load(squares_ptr + part * TOKENS + tl.arange(0, TOKENS), mask=part < parts, other=0.0)


@triton.jit
def row_scales(squares, squares_ptr, parts, eps, INPUTS: tl.constexpr):
    """[TOKENS, 1], from the result of `load_squares`."""
    TOKENS: tl.constexpr = squares.shape[1]
    for start in range(squares.shape[0], parts, squares.shape[0]):
        squares += load_squares(squares_ptr + start * TOKENS, parts - start, TOKENS)
    return tl.where(parts > 0, tl.rsqrt(tl.sum(squares, 0) / INPUTS + eps), 1.0)[:, None]


@triton.jit(do_not_specialize=["tokens", "parts"])
def _split_matmul_kernel(
    out_ptr,  # [SPLITS, tokens, OUTPUTS]
    squares_ptr,
    parts,
    eps,
    x_ptr,
    weight_ptr,
    bias_ptr,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
    SPLITS: tl.constexpr,
):
    output, split = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    rows, token = tl.minimum(output, OUTPUTS - 1), tl.arange(0, TOKENS)[:, None]
    if DEPENDENT:
        gdc_wait()
    if squares_ptr is not None:
        squares = load_squares(squares_ptr, parts, TOKENS)
    y = multiply(x_ptr, weight_ptr, rows, tokens, INPUTS, TOKENS, STEP, LANES, SPLITS, DEPENDENT)
    if squares_ptr is not None:
        y *= row_scales(squares, squares_ptr, parts, eps, INPUTS)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows, mask=split == 0, other=0.0).to(tl.float32)
    out_ptr += (split * tokens + token) * OUTPUTS + output
    tl.store(out_ptr, y, mask=(token < tokens) & (output < OUTPUTS))


def launch_matmul(
    kernel: Any, *args: object, x: torch.Tensor, linear: Linear, tile: Tile, **constants: object
) -> None:
    """Launch a kernel that calls `multiply`. `args` are its arguments before `x_ptr`."""
    outputs, inputs = linear.weight.shape
    dependent = hardware.describe(x.device).dependent_launch
    launch(
        kernel,
        (triton.cdiv(outputs, tile.rows), tile.splits),
        *args,
        x,
        *linear,
        len(x),
        OUTPUTS=outputs,
        INPUTS=inputs,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        STEP=tile.step,
        LANES=tile.lanes,
        DEPENDENT=dependent,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=dependent,
        **constants,
    )


def split_matmul(x: torch.Tensor | Normed, linear: Linear, tile: Tile) -> torch.Tensor:
    """fp32 [splits, tokens, outputs], for the next kernel to add up in a fixed order."""
    values, norm = (x.values, x.arguments()) if isinstance(x, Normed) else (x, (None, 0, 0.0))
    out = values.new_empty(tile.splits, len(values), len(linear.weight), dtype=torch.float32)
    launch_matmul(
        _split_matmul_kernel, out, *norm, x=values, linear=linear, tile=tile, SPLITS=tile.splits
    )
    return out
