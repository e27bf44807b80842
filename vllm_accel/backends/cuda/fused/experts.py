"""The two matmuls of the chosen experts. Each reads an expert once, for all of its tokens.

No kernel sorts the tokens by expert: each program picks out its own expert's. If they are more than
a tile takes, it goes over its weights again, which the L2 cache then holds.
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
    experts_ptr, tokens, BATCH: tl.constexpr, CHOICES: tl.constexpr, CHOICES_BLOCK: tl.constexpr
):
    """This program's expert, each token's choice of it or -1, and whether there is work to do.

    With few tokens there is a program for each choice, and the first of an expert's works.
    Otherwise there is one for each expert, and the last goes first: a shared one has most to do.
    """
    token, choice = tl.arange(0, BATCH)[:, None], tl.arange(0, CHOICES_BLOCK)[None, :]
    exists = (token < tokens) & (choice < CHOICES)
    chosen = tl.load(experts_ptr + token * CHOICES + choice, mask=exists, other=-1)
    index, by_choice = tl.program_id(2), tl.num_programs(2) == tokens * CHOICES
    expert = tl.load(experts_ptr + index, mask=by_choice, other=tl.num_programs(2) - 1 - index)
    choices = tl.max(tl.where(chosen == expert, choice, -1), 1)
    first = tl.min(tl.where(chosen == expert, token, BATCH))
    return expert, choices, tl.where(by_choice, first == index // CHOICES, first < BATCH)


@triton.jit
def _tiles(choices, TOKENS: tl.constexpr):
    """How many tiles this expert's tokens fill."""
    return (
        1 if choices.shape[0] <= TOKENS else tl.cdiv(tl.sum(tl.where(choices >= 0, 1, 0)), TOKENS)
    )


@triton.jit
def _tile_of(choices, tile, TOKENS: tl.constexpr, CHOICES: tl.constexpr):
    """[TOKENS] each: a tile's tokens, and their choices of this expert or -1."""
    token = tl.arange(0, choices.shape[0])
    if choices.shape[0] > TOKENS:
        places = tl.where(choices >= 0, tl.cumsum(tl.where(choices >= 0, 1, 0)) - 1, -1)
        here = places[None, :] == tile * TOKENS + tl.arange(0, TOKENS)[:, None]
        picks = tl.max(tl.where(here, (token * CHOICES + choices)[None, :], -1), 1)
        return tl.maximum(picks, 0) // CHOICES, tl.where(picks >= 0, picks % CHOICES, -1)
    else:
        return token, choices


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
    BATCH: tl.constexpr,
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
    expert, all_choices, works = _find_work(experts_ptr, tokens, BATCH, CHOICES, CHOICES_BLOCK)
    if not works:
        return
    rows = gate_and_up_rows(ROWS, WIDTH, RUN, GATE)
    if shared_weight_ptr is not None and (RUN != WIDTH or GATE != 0):
        rows = tl.where(expert == EXPERTS, gate_and_up_rows(ROWS, WIDTH, WIDTH, 0), rows)
    weight_ptr = _of_expert(weight_ptr, shared_weight_ptr, OUTPUTS * INPUTS, expert, EXPERTS)
    if scales_ptr is not None:
        scales_ptr = _of_expert(scales_ptr, shared_scales_ptr, scales_stride, expert, EXPERTS)
    column = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
    for tile in tl.range(_tiles(all_choices, TOKENS), num_stages=1):
        token, choices = _tile_of(all_choices, tile, TOKENS, CHOICES)
        y = multiply(
            x_ptr, x_scales_ptr, token, choices >= 0, weight_ptr, scales_ptr, rows,
            INPUTS, STEP, STAGES, LANES, 1, ROWS_PER_SCALE, GROUPED, DEPENDENT, EARLY,
        )  # fmt: skip
        cell = (token * CHOICES + choices)[:, None] * WIDTH + column
        tl.store(out_ptr + cell, swiglu(y), mask=(choices >= 0)[:, None] & (column < WIDTH))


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
    BATCH: tl.constexpr,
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
    expert, all_choices, works = _find_work(experts_ptr, tokens, BATCH, CHOICES, CHOICES_BLOCK)
    if not works:
        return
    output = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.minimum(output, OUTPUTS - 1)
    weight_ptr = _of_expert(weight_ptr, shared_weight_ptr, OUTPUTS * INPUTS, expert, EXPERTS)
    if scales_ptr is not None:
        scales_ptr = _of_expert(scales_ptr, shared_scales_ptr, scales_stride, expert, EXPERTS)
    # With stages, Triton would load a narrow expert's inputs ahead of the wait in `multiply`.
    for tile in tl.range(_tiles(all_choices, TOKENS), num_stages=1):
        token, choices = _tile_of(all_choices, tile, TOKENS, CHOICES)
        x_rows, present = token * CHOICES + choices, choices >= 0
        weights = tl.load(weights_ptr + x_rows, mask=present, other=0.0)
        y = multiply(
            x_ptr, x_scales_ptr, x_rows, present, weight_ptr, scales_ptr, rows,
            INPUTS, STEP, STAGES, LANES, 1, ROWS_PER_SCALE, GROUPED, DEPENDENT, EARLY,
        )  # fmt: skip
        cell = (choices * tokens + token)[:, None] * OUTPUTS + output
        tl.store(out_ptr + cell, y * weights[:, None], mask=present[:, None] & (output < OUTPUTS))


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
        BATCH=max(triton.next_power_of_2(tokens), tile.tokens),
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
