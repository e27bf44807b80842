"""A matmul onto the residual stream, and the RMSNorm after it."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.matmul import Normed, launch_matmul, multiply, split_matmul
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.fused_pass import Linear


@triton.jit(do_not_specialize=["tokens"])
def _residual_kernel(
    sum_ptr,
    normed_ptr,
    squares_ptr,
    residual_ptr,
    norm_ptr,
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
):
    output, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, TOKENS)
    rows, cell = tl.minimum(output, OUTPUTS - 1), token[:, None] * OUTPUTS + output
    inside = (token[:, None] < tokens) & (output < OUTPUTS)
    norm = tl.load(norm_ptr + output, mask=output < OUTPUTS, other=0.0)
    if DEPENDENT:
        gdc_wait()
    residual = tl.load(residual_ptr + cell, mask=inside, other=0.0)
    y = multiply(x_ptr, weight_ptr, rows, tokens, INPUTS, TOKENS, STEP, LANES, 1, DEPENDENT)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows).to(tl.float32)
    y = tl.where(inside, y + residual.to(tl.float32), 0.0)
    tl.store(sum_ptr + cell, y, mask=inside)
    tl.store(normed_ptr + cell, y * norm.to(tl.float32), mask=inside)
    tl.store(squares_ptr + tl.program_id(0) * TOKENS + token, tl.sum(y * y, 1))


@triton.jit
def _norm_kernel(
    sum_ptr,
    normed_ptr,
    residual_ptr,
    norm_ptr,
    splits_ptr,  # [SPLITS, tokens, WIDTH]
    eps,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    if DEPENDENT:
        gdc_launch_dependents()
    column = tl.arange(0, BLOCK)
    cell, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    norm = tl.load(norm_ptr + column, mask=inside, other=0.0).to(tl.float32)
    if DEPENDENT:
        gdc_wait()
    y = tl.load(residual_ptr + cell, mask=inside, other=0.0).to(tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(splits_ptr + split * tl.num_programs(0) * WIDTH + cell, mask=inside, other=0.0)
    if SPLITS:
        tl.store(sum_ptr + cell, y, mask=inside)
    tl.store(normed_ptr + cell, y * tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * norm, mask=inside)


def add_and_norm(
    residual: torch.Tensor, splits: torch.Tensor | None, norm: torch.Tensor, eps: float
) -> tuple[torch.Tensor, Normed]:
    """Add the result of `split_matmul`, if any. The rows come back scaled."""
    tokens, width = residual.shape
    total = residual if splits is None else torch.empty_like(residual)
    normed, block = torch.empty_like(residual), triton.next_power_of_2(width)
    # A pass begins with a plain norm, and what ran before the pass may have written any input.
    dependent = splits is not None and hardware.describe(residual.device).dependent_launch
    launch(
        _norm_kernel,
        (tokens,),
        *(total, normed, residual, norm, splits, eps),
        SPLITS=0 if splits is None else len(splits),
        WIDTH=width,
        BLOCK=block,
        DEPENDENT=dependent,
        num_warps=min(max(block // 256, 1), 16),
        launch_pdl=dependent,
    )
    return total, Normed(normed, residual.new_empty(0, dtype=torch.float32), eps)


def add_matmul(
    residual: torch.Tensor,
    x: torch.Tensor,
    linear: Linear,
    norm: torch.Tensor,
    eps: float,
    tile: Tile,
) -> tuple[torch.Tensor, Normed]:
    """`residual + linear(x)` as a new tensor, and its RMSNorm with the weight `norm`."""
    # Rows that lack their scale could overflow or underflow fp16.
    if tile.splits > 1 or x.dtype == torch.float16:
        return add_and_norm(residual, split_matmul(x, linear, tile), norm, eps)
    total, normed = torch.empty_like(residual), torch.empty_like(residual)
    parts = triton.cdiv(len(linear.weight), tile.rows)
    squares = x.new_empty(parts, tile.tokens, dtype=torch.float32)
    launch_matmul(
        _residual_kernel, total, normed, squares, residual, norm, x=x, linear=linear, tile=tile
    )
    return total, Normed(normed, squares, eps)
