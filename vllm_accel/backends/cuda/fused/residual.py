"""Adds a block's result to the residual stream, and applies the RMSNorm of the next block."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.matmul import Activations, launch_matmul, multiply
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.cuda.rounding import (
    Rounded,
    grouped_columns,
    rounding_arguments,
    row_launch,
    store_rounded,
)
from vllm_accel.backends.fused_pass import Fp8, Linear, Norm


@triton.jit(do_not_specialize=["tokens"])
def _residual_kernel(
    sum_ptr,
    normed_ptr,
    squares_ptr,
    residual_ptr,
    norm_ptr,
    norm_offset,
    x_ptr,
    x_scales_ptr,
    weight_ptr,
    scales_ptr,
    bias_ptr,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
    EARLY: tl.constexpr,
):
    output, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TOKENS)
    rows, cell = tl.minimum(output, OUTPUTS - 1), token[:, None] * OUTPUTS + output
    inside = (token[:, None] < tokens) & (output < OUTPUTS)
    norm = tl.load(norm_ptr + output, mask=output < OUTPUTS, other=0.0)
    if DEPENDENT:
        gdc_wait()
    residual = tl.load(residual_ptr + cell, mask=inside, other=0.0)
    y = multiply(
        x_ptr, x_scales_ptr, token, token < tokens, weight_ptr, scales_ptr, rows,
        INPUTS, STEP, STAGES, LANES, 1, ROWS_PER_SCALE, GROUPED, DEPENDENT, EARLY,
    )  # fmt: skip
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows).to(tl.float32)
    y = tl.where(inside, y + residual.to(tl.float32), 0.0)
    tl.store(sum_ptr + cell, y, mask=inside)
    tl.store(normed_ptr + cell, y * (norm.to(tl.float32) + norm_offset), mask=inside)
    tl.store(squares_ptr + tl.program_id(0) * TOKENS + token, tl.sum(y * y, 1))


@triton.jit
def add_splits(residual_ptr, splits_ptr, cell, inside, split_stride, SPLITS: tl.constexpr):
    y = tl.load(residual_ptr + cell, mask=inside, other=0.0).to(tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(splits_ptr + split * split_stride + cell, mask=inside, other=0.0)
    return y


@triton.jit
def _norm_kernel(
    sum_ptr,
    normed_ptr,
    residual_ptr,
    splits_ptr,  # [SPLITS, tokens, WIDTH]
    norm_ptr,
    eps,
    norm_offset,
    rounded_ptr,
    rounded_scales_ptr,
    input_scale_ptr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    if DEPENDENT:
        gdc_launch_dependents()
    token, column = tl.program_id(0), grouped_columns(BLOCK)
    cell, inside = token * WIDTH + column, column < WIDTH
    norm = tl.load(norm_ptr + column, mask=inside, other=0.0).to(tl.float32) + norm_offset
    if DEPENDENT:
        gdc_wait()
    y = add_splits(residual_ptr, splits_ptr, cell, inside, tl.num_programs(0) * WIDTH, SPLITS)
    if SPLITS:
        tl.store(sum_ptr + cell, y, mask=inside)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * norm
    tl.store(normed_ptr + cell, y, mask=inside)
    if rounded_ptr is not None:
        store_rounded(y, token, rounded_ptr, rounded_scales_ptr, input_scale_ptr, WIDTH, GROUPED)


def add_and_norm(
    residual: torch.Tensor, splits: torch.Tensor | None, norm: Norm, fp8: Fp8 | None = None
) -> tuple[torch.Tensor, Activations]:
    """Add the `splits` of a result, if any. The norm's output is also rounded for `fp8`."""
    tokens, width = residual.shape
    total = residual if splits is None else torch.empty_like(residual)
    normed = torch.empty_like(residual)
    rounded = Rounded.empty(tokens, width, fp8, residual.device) if fp8 else None
    # A pass begins with a plain norm, and what ran before the pass may have written any input.
    dependent = splits is not None and hardware.describe(residual.device).dependent_launch
    launch(
        _norm_kernel,
        (tokens,),
        total,
        normed,
        residual,
        splits,
        norm.weight,
        norm.eps,
        norm.offset,
        **rounding_arguments(rounded, fp8),
        **row_launch(width),
        SPLITS=0 if splits is None else len(splits),
        DEPENDENT=dependent,
        launch_pdl=dependent,
    )
    # No squares and none are the same to a matmul. With none, 16-bit layers all compile alike.
    squares = None if fp8 else residual.new_empty(0, dtype=torch.float32)
    return total, Activations(normed, squares, norm.eps, rounded)


def add_matmul(
    residual: torch.Tensor, x: Activations, linear: Linear, norm: Norm, tile: Tile
) -> tuple[torch.Tensor, Activations]:
    """`residual + linear(x)` as a new tensor, and its norm, whose rows lack their scale.

    Such rows could overflow or underflow fp16, and the tile must not split the inputs.
    """
    total, normed = torch.empty_like(residual), torch.empty_like(residual)
    parts = triton.cdiv(len(linear.weight), tile.rows)
    squares = residual.new_empty(parts, tile.tokens, dtype=torch.float32)
    launch_matmul(
        _residual_kernel,
        x,
        linear,
        tile,
        sum_ptr=total,
        normed_ptr=normed,
        squares_ptr=squares,
        residual_ptr=residual,
        norm_ptr=norm.weight,
        norm_offset=norm.offset,
    )
    return total, Activations(normed, squares, norm.eps)
