"""The loops that all matmuls share, and the kernel for one with no step of its own at the end."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.cuda.rounding import GROUP, Rounded, round_rows
from vllm_accel.backends.fused_pass import Linear


class Activations(NamedTuple):
    """A matmul's input. If an RMSNorm made it, its rows may still lack their scale."""

    values: torch.Tensor  # 16-bit [rows, width]
    # fp32 [parts, Tile.tokens] sums of the rows' squares, with no parts if the rows are scaled.
    squares: torch.Tensor | None = None
    eps: float = 0.0
    # The same in FP8, if the kernel that made them has rounded them for their matmul.
    rounded: Rounded | None = None

    def norm_arguments(self) -> dict[str, object]:
        parts = 0 if self.squares is None else len(self.squares)
        return {"squares_ptr": self.squares, "parts": parts, "eps": self.eps}


@triton.jit
def _multiply_16_bit(
    x_ptr,
    x_rows,
    present,
    weight_ptr,
    rows,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
):
    SPAN: tl.constexpr = (INPUTS + SPLITS * STEP - 1) // (SPLITS * STEP) * STEP
    ROWS: tl.constexpr = rows.shape[0]
    TOKENS: tl.constexpr = x_rows.shape[0]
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
    x_ptr += x_rows[:, None] * INPUTS + column
    for start in range(0, SPAN, STEP):
        if SPAN * SPLITS == INPUTS:
            weights = tl.load(weight_ptr + start)
            x = tl.load(x_ptr + start, mask=present[:, None], other=0.0)
        else:
            inside = column < INPUTS - start
            weights = tl.load(weight_ptr + start, mask=inside, other=0.0)
            x = tl.load(x_ptr + start, mask=present[:, None] & inside, other=0.0)
        if LANES > 1:
            total = tl.dot(weights, tl.trans(x, 0, 2, 1), total)
        elif WEIGHT_LEFT:
            total = tl.dot(weights, tl.trans(x), total)
        else:
            total = tl.dot(x, tl.trans(weights), total)
    if LANES > 1:
        total = tl.trans(tl.sum(total, 0))
    elif WEIGHT_LEFT:
        total = tl.trans(total)
    return total


@triton.jit
def wait(DEPENDENT: tl.constexpr, EARLY: tl.constexpr):
    if DEPENDENT:
        gdc_wait()
        if EARLY:
            gdc_launch_dependents()


@triton.jit
def _load_inputs(ptr, mask, column, end, WHOLE: tl.constexpr):
    """`mask` is of rows, or None. Unless all steps are WHOLE, columns from `end` on are zeros."""
    if not WHOLE:
        mask = column < end if mask is None else mask & (column < end)
    return tl.load(ptr) if mask is None else tl.load(ptr, mask=mask, other=0.0)


@triton.jit
def _multiply_fp8(
    x_ptr,
    x_scales_ptr,
    x_rows,
    present,
    weight_ptr,
    scales_ptr,
    rows,
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
    EARLY: tl.constexpr,
):
    STEPS: tl.constexpr = (INPUTS + SPLITS * STEP - 1) // (SPLITS * STEP)
    WHOLE: tl.constexpr = STEPS * STEP * SPLITS == INPUTS
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP if GROUPED else 1
    # A product takes inputs of one scale, and with lanes each lane takes its own.
    WIDTH: tl.constexpr = GROUP if GROUPED else STEP // LANES
    STRIDE: tl.constexpr = WIDTH * LANES
    first = tl.program_id(1) * STEPS * STEP if SPLITS > 1 else 0
    if LANES > 1:
        first += tl.arange(0, LANES)[:, None, None] * WIDTH
        total = tl.zeros((LANES, rows.shape[0], x_rows.shape[0]), tl.float32)
    else:
        total = tl.zeros((rows.shape[0], x_rows.shape[0]), tl.float32)
    column = first + tl.arange(0, WIDTH)[None, :]
    weight_ptr += rows[:, None] * INPUTS + column
    x_ptr += x_rows[:, None] * INPUTS + column
    scales_ptr += rows[:, None] // ROWS_PER_SCALE * GROUPS
    HELD: tl.constexpr = STEPS * STEP == STRIDE
    if HELD:  # One product takes all of this program's weights, so they load before the wait.
        weights = _load_inputs(weight_ptr, None, column, INPUTS, WHOLE)
    if HELD or not GROUPED:
        scales = tl.load(
            scales_ptr + tl.minimum(first // GROUP, GROUPS - 1) if GROUPED else scales_ptr
        )
    wait(DEPENDENT, EARLY)
    if not GROUPED:
        scales *= tl.load(x_scales_ptr + x_rows[None, :], mask=present[None, :], other=0.0)
    # Only a loop that names its stages also loads the scales ahead.
    for start in tl.range(
        0, STEPS * STEP, STRIDE, num_stages=STAGES, loop_unroll_factor=STEP // STRIDE
    ):
        if not HELD:
            weights = _load_inputs(weight_ptr + start, None, column, INPUTS - start, WHOLE)
        x = _load_inputs(x_ptr + start, present[:, None], column, INPUTS - start, WHOLE)
        x = tl.trans(x, 0, 2, 1) if LANES > 1 else tl.trans(x)
        if GROUPED:
            group = tl.minimum((first + start) // GROUP, GROUPS - 1)
            x_group = x_scales_ptr + x_rows[None, :] * GROUPS + group
            x_scales = tl.load(x_group, mask=present[None, :], other=0.0)
            if not HELD:
                scales = tl.load(scales_ptr + group)
            total += tl.dot(weights, x) * (scales * x_scales)
        else:
            # Hopper sums FP8 products in fewer bits than fp32's, so each step starts from zero.
            total = tl.dot(weights, x, total, max_num_imprecise_acc=WIDTH)
    if LANES > 1:
        total = tl.sum(total, 0)
    if not GROUPED:
        total *= scales
    return tl.trans(total)


@triton.jit
def multiply(
    x_ptr,
    x_scales_ptr,
    x_rows,
    present,  # which of `x_rows` to read; the others count as zeros
    weight_ptr,
    scales_ptr,
    rows,  # of the weight, all in range
    INPUTS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Wait for the kernel ahead. Then fp32 [x_rows, rows], over this program's split of inputs."""
    if scales_ptr is None:
        wait(DEPENDENT, EARLY)
        y = _multiply_16_bit(x_ptr, x_rows, present, weight_ptr, rows, INPUTS, STEP, LANES, SPLITS)
    else:
        y = _multiply_fp8(
            x_ptr, x_scales_ptr, x_rows, present, weight_ptr, scales_ptr, rows,
            INPUTS, STEP, STAGES, LANES, SPLITS, ROWS_PER_SCALE, GROUPED, DEPENDENT, EARLY,
        )  # fmt: skip
    if DEPENDENT and not EARLY:
        gdc_launch_dependents()
    return y


@triton.jit
def load_squares(squares_ptr, parts, TOKENS: tl.constexpr):
    """The first `Activations.squares`. Asked for before `multiply`, they arrive while it runs."""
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


@triton.jit
def project(
    rows,
    x_ptr,
    x_scales_ptr,
    squares_ptr,
    parts,
    eps,
    weight_ptr,
    scales_ptr,
    bias_ptr,
    tokens,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    SPLITS: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Wait for the kernel ahead, and apply `rows` of a `Linear` to all tokens: [TOKENS, rows]."""
    if squares_ptr is not None:
        wait(DEPENDENT, False)
        squares = load_squares(squares_ptr, parts, TOKENS)
    token = tl.arange(0, TOKENS)
    y = multiply(
        x_ptr, x_scales_ptr, token, token < tokens, weight_ptr, scales_ptr, rows,
        INPUTS, STEP, STAGES, LANES, SPLITS, ROWS_PER_SCALE, GROUPED, DEPENDENT, EARLY,
    )  # fmt: skip
    if squares_ptr is not None:
        y *= row_scales(squares, squares_ptr, parts, eps, INPUTS)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows, mask=tl.program_id(1) == 0, other=0.0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["tokens", "parts"])
def _matmul_kernel(
    out_ptr,  # [SPLITS, tokens, OUTPUTS], or half as wide if GATED
    x_ptr,
    x_scales_ptr,
    squares_ptr,
    parts,
    eps,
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
    SPLITS: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
    EARLY: tl.constexpr,
    GATED: tl.constexpr,
    BESIDE: tl.constexpr,
):
    if DEPENDENT and BESIDE:
        gdc_launch_dependents()
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    COLUMNS: tl.constexpr = ROWS // 2 if GATED else ROWS
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    rows = gate_and_up_rows(ROWS, WIDTH, WIDTH, 0) if GATED else tl.minimum(column, WIDTH - 1)
    y = project(
        rows, x_ptr, x_scales_ptr, squares_ptr, parts, eps, weight_ptr, scales_ptr, bias_ptr,
        tokens, INPUTS, TOKENS, STEP, STAGES, LANES, SPLITS, ROWS_PER_SCALE, GROUPED,
        DEPENDENT and not BESIDE, EARLY,
    )  # fmt: skip
    if GATED:
        y = swiglu(y)
    token = tl.arange(0, TOKENS)[:, None]
    out_ptr += (tl.program_id(1) * tokens + token) * WIDTH + column
    tl.store(out_ptr, y, mask=(token < tokens) & (column < WIDTH))
    if DEPENDENT and BESIDE:
        gdc_wait()  # The next kernel waits for this one alone, and reads both results.


@triton.jit
def gate_and_up_rows(
    ROWS: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr, GATE: tl.constexpr
):
    """This program's rows of a weight in which runs of gate and up rows take turns.

    GATE is the first run of gate rows, 0 or 1. In the result, each gate row precedes its up row.
    """
    turn = tl.arange(0, ROWS)
    column = tl.minimum(tl.program_id(0) * (ROWS // 2) + turn // 2, WIDTH - 1)
    return (column // RUN * 2 + (turn + GATE) % 2) * RUN + column % RUN


@triton.jit
def swiglu(y):
    gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


def operand_arguments(x: Activations, linear: Linear, tile: Tile) -> dict[str, Any]:
    """What a kernel passes on to `multiply`. If `x` still needs rounding, this launches that."""
    fp8, dependent = linear.fp8, hardware.describe(x.values.device).dependent_launch
    operands: tuple[torch.Tensor, torch.Tensor | None] = x.values, None
    if fp8:
        operands = x.rounded or round_rows(x.values, fp8)
    return {
        "x_ptr": operands[0],
        "x_scales_ptr": operands[1],
        "weight_ptr": linear.weight,
        "scales_ptr": fp8 and fp8.scales,
        "OUTPUTS": linear.weight.shape[-2],
        "INPUTS": linear.weight.shape[-1],
        "TOKENS": tile.tokens,
        "ROWS": tile.rows,
        "STEP": tile.step,
        "STAGES": tile.stages,
        "LANES": tile.lanes,
        "ROWS_PER_SCALE": fp8.rows_per_scale if fp8 else 0,
        "GROUPED": fp8 is not None and fp8.grouped,
        "DEPENDENT": dependent,
        "EARLY": tile.early,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "launch_pdl": dependent,
    }


def launch_matmul(kernel: Any, x: Activations, linear: Linear, tile: Tile, **own: object) -> None:
    launch(
        kernel,
        (triton.cdiv(len(linear.weight), tile.rows), tile.splits),
        **operand_arguments(x, linear, tile),
        bias_ptr=linear.bias,
        tokens=len(x.values),
        **own,
    )


def _matmul(
    out: torch.Tensor, x: Activations, linear: Linear, tile: Tile, gated: bool, beside: bool = False
) -> None:
    own = x.norm_arguments() | {"out_ptr": out, "SPLITS": tile.splits, "GATED": gated}
    launch_matmul(_matmul_kernel, x, linear, tile, BESIDE=beside, **own)


def split_matmul(x: Activations, linear: Linear, tile: Tile) -> torch.Tensor:
    """fp32 [splits, tokens, outputs], for the next kernel to add up in a fixed order."""
    out = x.values.new_empty(tile.splits, len(x.values), len(linear.weight), dtype=torch.float32)
    _matmul(out, x, linear, tile, gated=False)
    return out


def matmul(x: Activations, linear: Linear, tile: Tile, beside: bool = False) -> torch.Tensor:
    """16-bit [tokens, outputs]. The tile must not split the inputs.

    It may run `beside` the matmul ahead, if that one has waited for the same `x`.
    """
    out = x.values.new_empty(len(x.values), len(linear.weight))
    _matmul(out, x, linear, tile, gated=False, beside=beside)
    return out


def gate_up(x: Activations, linear: Linear, tile: Tile) -> torch.Tensor:
    """The SwiGLU, 16-bit [tokens, intermediate_size]. The tile must not split the inputs."""
    out = x.values.new_empty(len(x.values), len(linear.weight) // 2)
    _matmul(out, x, linear, tile, gated=True)
    return out
