"""The two matmuls of the chosen experts. Each reads an expert once, for all of its tokens.

Tokens are not sorted by expert: a program takes every token, and masks those that are not its
expert's. The matmuls wait for the weights, so the idle columns cost nothing.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from vllm_accel.backends.cuda.fused.matmul import (
    Activations,
    gate_and_up_rows,
    multiply,
    operand_arguments,
    swiglu,
)
from vllm_accel.backends.cuda.fused.routing import Choices
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.fused_pass import Experts, Linear


@triton.jit
def _find_work(
    experts_ptr, tokens, TOKENS: tl.constexpr, CHOICES: tl.constexpr, CHOICES_BLOCK: tl.constexpr
):
    """This program's expert, each token's choice of it or -1, and whether there is work to do.

    With few tokens there is a program for each choice, and the first of an expert's works.
    Otherwise there is one for each expert.
    """
    token, choice = tl.arange(0, TOKENS)[:, None], tl.arange(0, CHOICES_BLOCK)[None, :]
    exists = (token < tokens) & (choice < CHOICES)
    chosen = tl.load(experts_ptr + token * CHOICES + choice, mask=exists, other=-1)
    index, by_choice = tl.program_id(2), tl.num_programs(2) == tokens * CHOICES
    expert = tl.load(experts_ptr + index, mask=by_choice, other=index)
    choices = tl.max(tl.where(chosen == expert, choice, -1), 1)
    first = tl.min(tl.where(chosen == expert, token, TOKENS))
    return expert, choices, tl.where(by_choice, first == index // CHOICES, first < TOKENS)


@triton.jit
def _of_expert(ptr, shared_ptr, stride, expert, EXPERTS: tl.constexpr):
    ptr += expert.to(tl.int64) * stride
    if shared_ptr is not None:
        ptr = tl.where(expert == EXPERTS, shared_ptr, ptr)
    return tl.multiple_of(ptr, 16) if ptr.dtype.element_ty != tl.float32 else ptr


@triton.jit(do_not_specialize=["tokens"])
def _experts_up_kernel(
    out_ptr,  # [tokens, CHOICES, OUTPUTS / 2]
    experts_ptr,
    x_ptr,
    x_scales_ptr,
    weight_ptr,
    scales_ptr,
    shared_weight_ptr,
    shared_scales_ptr,
    scales_stride,
    tokens,
    RUN: tl.constexpr,
    GATE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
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
    WIDTH: tl.constexpr = OUTPUTS // 2
    if DEPENDENT:
        gdc_wait()
    expert, choices, works = _find_work(experts_ptr, tokens, TOKENS, CHOICES, CHOICES_BLOCK)
    if not works:
        return
    rows = gate_and_up_rows(ROWS, WIDTH, RUN, GATE)
    if shared_weight_ptr is not None and (RUN != WIDTH or GATE != 0):
        rows = tl.where(expert == EXPERTS, gate_and_up_rows(ROWS, WIDTH, WIDTH, 0), rows)
    weight_ptr = _of_expert(weight_ptr, shared_weight_ptr, OUTPUTS * INPUTS, expert, EXPERTS)
    if scales_ptr is not None:
        scales_ptr = _of_expert(scales_ptr, shared_scales_ptr, scales_stride, expert, EXPERTS)
    token = tl.arange(0, TOKENS)
    y = multiply(
        x_ptr, x_scales_ptr, token, choices >= 0, weight_ptr, scales_ptr, rows,
        INPUTS, STEP, STAGES, LANES, 1, ROWS_PER_SCALE, GROUPED, DEPENDENT, EARLY,
    )  # fmt: skip
    column = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    out_ptr += (token * CHOICES + choices)[:, None] * WIDTH + column
    tl.store(out_ptr, swiglu(y), mask=(choices >= 0)[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["tokens"])
def _experts_down_kernel(
    out_ptr,  # [CHOICES, tokens, OUTPUTS]
    experts_ptr,
    weights_ptr,
    x_ptr,
    x_scales_ptr,
    weight_ptr,
    scales_ptr,
    shared_weight_ptr,
    shared_scales_ptr,
    scales_stride,
    tokens,
    EXPERTS: tl.constexpr,
    CHOICES: tl.constexpr,
    CHOICES_BLOCK: tl.constexpr,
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
    # The first matmul waited for the choices before it let this one start.
    expert, choices, works = _find_work(experts_ptr, tokens, TOKENS, CHOICES, CHOICES_BLOCK)
    if not works:
        return
    token, output = tl.arange(0, TOKENS), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows, x_rows = tl.minimum(output, OUTPUTS - 1), token * CHOICES + choices
    weights = tl.load(weights_ptr + x_rows, mask=choices >= 0, other=0.0)
    weight_ptr = _of_expert(weight_ptr, shared_weight_ptr, OUTPUTS * INPUTS, expert, EXPERTS)
    if scales_ptr is not None:
        scales_ptr = _of_expert(scales_ptr, shared_scales_ptr, scales_stride, expert, EXPERTS)
    y = multiply(
        x_ptr, x_scales_ptr, x_rows, choices >= 0, weight_ptr, scales_ptr, rows,
        INPUTS, STEP, STAGES, LANES, 1, ROWS_PER_SCALE, GROUPED, DEPENDENT, EARLY,
    )  # fmt: skip
    out_ptr += (choices * tokens + token)[:, None] * OUTPUTS + output
    tl.store(out_ptr, y * weights[:, None], mask=(choices >= 0)[:, None] & (output < OUTPUTS))


def _launch(
    kernel: Any,
    x: Activations,
    linear: Linear,
    shared: Linear | None,
    choices: Choices,
    tile: Tile,
    **own: object,
) -> None:
    (experts, outputs, _), (tokens, count) = linear.weight.shape, choices.experts.shape
    with_shared = experts + 1 if shared else experts
    # `_find_work` tells the two kinds of grid apart by their size.
    programs = tokens * count if tokens * count <= with_shared else with_shared
    launch(
        kernel,
        (triton.cdiv(outputs, tile.rows), 1, programs),
        **operand_arguments(x, linear, tile),
        experts_ptr=choices.experts,
        shared_weight_ptr=shared and shared.weight,
        shared_scales_ptr=shared and shared.fp8 and shared.fp8.scales,
        scales_stride=linear.fp8.scales.stride(0) if linear.fp8 else 0,
        tokens=tokens,
        EXPERTS=experts,
        CHOICES=count,
        CHOICES_BLOCK=triton.next_power_of_2(count),
        **own,
    )


def apply_experts(
    x: Activations, block: Experts, choices: Choices, up_tile: Tile, down_tile: Tile
) -> torch.Tensor:
    """fp32 [choices, tokens, hidden_size], weighted, for the next kernel to add up in order."""
    (tokens, count), (_, hidden, inner) = choices.experts.shape, block.down.weight.shape
    shared_up, shared_down = block.shared.mlp if block.shared else (None, None)
    gated = x.values.new_empty(tokens * count, inner)
    layout = {"RUN": block.run, "GATE": 1 if block.up_first else 0}
    _launch(
        _experts_up_kernel, x, block.gate_up, shared_up, choices, up_tile, out_ptr=gated, **layout
    )
    out = gated.new_empty(count, tokens, hidden, dtype=torch.float32)
    _launch(
        _experts_down_kernel,
        Activations(gated),
        block.down,
        shared_down,
        choices,
        down_tile,
        out_ptr=out,
        weights_ptr=choices.weights,
    )
    return out
