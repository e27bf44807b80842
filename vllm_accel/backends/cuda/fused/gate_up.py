"""The gate and up matmuls, with their SwiGLU."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from vllm_accel.backends.cuda.fused.matmul import (
    Normed,
    launch_matmul,
    load_squares,
    multiply,
    row_scales,
)
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.fused_pass import Linear


@triton.jit(do_not_specialize=["tokens", "parts"])
def _gate_up_kernel(
    out_ptr,
    squares_ptr,
    parts,
    eps,
    x_ptr,
    weight_ptr,  # all gate rows, then all up rows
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
    WIDTH: tl.constexpr = OUTPUTS // 2
    # Gate and up rows take turns in the tile.
    first, turn = tl.program_id(0) * (ROWS // 2), tl.arange(0, ROWS)
    rows = tl.minimum(first + turn // 2, WIDTH - 1) + turn % 2 * WIDTH
    if DEPENDENT:
        gdc_wait()
    squares = load_squares(squares_ptr, parts, TOKENS)
    y = multiply(x_ptr, weight_ptr, rows, tokens, INPUTS, TOKENS, STEP, LANES, 1, DEPENDENT)
    y *= row_scales(squares, squares_ptr, parts, eps, INPUTS)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows).to(tl.float32)
    gate, up = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
    token, column = tl.arange(0, TOKENS)[:, None], first + tl.arange(0, ROWS // 2)
    inside = (token < tokens) & (column < WIDTH)
    tl.store(out_ptr + token * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=inside)


def gate_up(x: Normed, linear: Linear, tile: Tile) -> torch.Tensor:
    """[tokens, intermediate_size]. The tile must not split the inputs."""
    out = x.values.new_empty(len(x.values), len(linear.weight) // 2)
    launch_matmul(_gate_up_kernel, out, *x.arguments(), x=x.values, linear=linear, tile=tile)
    return out
