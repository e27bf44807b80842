"""The residual sum and RMSNorm ahead of experts, with the router and each token's choices.

The router's product is linear, so the first kernel takes it before the norm's scale is known, in
parts of `GROUP` columns. The second finishes the norm and the choices side by side.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.matmul import Activations
from vllm_accel.backends.cuda.fused.residual import add_splits
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.cuda.rounding import (
    GROUP,
    Rounded,
    rounding_arguments,
    scale_for,
    to_fp8,
)
from vllm_accel.backends.fused_pass import FP8_GROUP, Experts, Norm

# What one program of the router takes.
_TOKENS, _EXPERTS = tl.constexpr(8), tl.constexpr(64)
_NO_KEY = tl.constexpr(-(2**31))


class Choices(NamedTuple):
    """[tokens, choices] each. A shared expert is the last choice, and the last expert."""

    experts: torch.Tensor
    weights: torch.Tensor


@triton.jit(do_not_specialize=["tokens"])
def _router_kernel(
    sum_ptr,
    logits_ptr,  # [tokens, parts, EXPERTS]
    totals_ptr,  # [tokens, 3, parts]: sums of squares, largest values, and the shared gate's logit
    residual_ptr,
    splits_ptr,
    norm_ptr,
    norm_offset,
    router_ptr,
    shared_gate_ptr,
    tokens,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    PARTS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    if DEPENDENT:
        gdc_launch_dependents()
    part = tl.program_id(0)
    column = part * GROUP + tl.arange(0, GROUP)[None, :]
    expert = tl.program_id(1) * _EXPERTS + tl.arange(0, _EXPERTS)[:, None]
    token = tl.program_id(2) * _TOKENS + tl.arange(0, _TOKENS)
    cell, inside = token[:, None] * WIDTH + column, (token[:, None] < tokens) & (column < WIDTH)
    norm = tl.load(norm_ptr + column, mask=column < WIDTH, other=0.0).to(tl.float32) + norm_offset
    exists = (expert < EXPERTS) & (column < WIDTH)
    router = tl.load(router_ptr + expert * WIDTH + column, mask=exists, other=0.0)
    if shared_gate_ptr is not None:
        shared_gate = tl.load(shared_gate_ptr + column, mask=column < WIDTH, other=0.0)
    if DEPENDENT:
        gdc_wait()
    y = add_splits(residual_ptr, splits_ptr, cell, inside, tokens * WIDTH, SPLITS)
    y = y.to(router.dtype).to(tl.float32)  # as the second kernel reads it
    if tl.program_id(1) * _EXPERTS < EXPERTS:
        logits = tl.dot(router, tl.trans((y * norm).to(router.dtype)))
        own = (token[None, :] * PARTS + part) * EXPERTS + expert
        tl.store(logits_ptr + own, logits, mask=(token[None, :] < tokens) & (expert < EXPERTS))
    else:
        tl.store(sum_ptr + cell, y, mask=inside)
        place = totals_ptr + token * 3 * PARTS + part
        tl.store(place, tl.sum(y * y, 1), mask=token < tokens)
        tl.store(place + PARTS, tl.max(tl.abs(y * norm), 1), mask=token < tokens)
        if shared_gate_ptr is not None:
            tl.store(place + 2 * PARTS, tl.sum(y * norm * shared_gate, 1), mask=token < tokens)


@triton.jit
def _top_k(logits, EXPERTS: tl.constexpr, TOP_K: tl.constexpr):
    """Each expert's place by its logit, or TOP_K if it is not chosen. The first of equals wins."""
    expert = tl.arange(0, logits.shape[0])
    # The logits hold bf16 values. These integers sort as they do, and no two are equal.
    bits = logits.to(tl.int32, bitcast=True) >> 16
    keys = (tl.where(bits < 0, bits ^ 0x7FFF, bits) << 16) | (0xFFFF - expert)
    keys = tl.where(expert < EXPERTS, keys, _NO_KEY)
    places = tl.full(expert.shape, TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        best = keys == tl.max(keys)
        places, keys = tl.where(best, place, places), tl.where(best, _NO_KEY, keys)
    return places


@triton.jit
def _choose_kernel(
    experts_ptr,
    weights_ptr,
    normed_ptr,
    sum_ptr,
    logits_ptr,
    totals_ptr,
    slots_ptr,
    norm_ptr,
    eps,
    norm_offset,
    rounded_ptr,
    rounded_scales_ptr,
    input_scale_ptr,
    GROUPED: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS_BLOCK: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    PARTS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    if DEPENDENT:
        gdc_launch_dependents()
    part, token, every_part = tl.program_id(0), tl.program_id(1), tl.arange(0, PARTS_BLOCK)
    column = part * GROUP + tl.arange(0, GROUP)
    norm = tl.load(norm_ptr + column, mask=column < WIDTH, other=0.0).to(tl.float32) + norm_offset
    # Padding takes the first token's experts, so that no weight is read for its sake.
    source = tl.where((part == PARTS) & (tl.load(slots_ptr + token) < 0), 0, token)
    totals_ptr += source * 3 * PARTS + every_part
    if DEPENDENT:
        gdc_wait()
    squares = tl.load(totals_ptr, mask=every_part < PARTS, other=0.0)
    if part < PARTS:
        cell = token * WIDTH + column
        y = tl.load(sum_ptr + cell, mask=column < WIDTH, other=0.0).to(tl.float32)
        largest = tl.load(totals_ptr + PARTS, mask=every_part < PARTS, other=0.0)
        scale = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
        y = y * norm * scale
        tl.store(normed_ptr + cell, y, mask=column < WIDTH)
        if rounded_ptr is not None:
            if GROUPED:
                rounding = scale_for(tl.max(tl.where(every_part == part, largest, 0.0)) * scale)
                tl.store(rounded_scales_ptr + token * PARTS + part, rounding)
            else:
                if input_scale_ptr is None:
                    rounding = scale_for(tl.max(largest) * scale)
                else:
                    rounding = tl.load(input_scale_ptr)
                tl.store(rounded_scales_ptr + token, rounding, mask=part == 0)
            tl.store(rounded_ptr + cell, to_fp8(y, rounding), mask=column < WIDTH)
    else:
        expert = tl.arange(0, EXPERTS_BLOCK)
        parts_ptr = logits_ptr + (source * PARTS + every_part[:, None]) * EXPERTS + expert
        parts = tl.load(parts_ptr, mask=(every_part[:, None] < PARTS) & (expert < EXPERTS), other=0)
        if CHOICES > TOP_K:
            shared = tl.load(totals_ptr + 2 * PARTS, mask=every_part < PARTS, other=0.0)
        scale = tl.rsqrt(tl.sum(squares) / WIDTH + eps)
        logits = (tl.sum(parts, 0) * scale).to(tl.bfloat16).to(tl.float32)  # as vLLM's are
        logits = tl.where(expert < EXPERTS, logits, float("-inf"))
        places = _top_k(logits, EXPERTS, TOP_K)
        weights = tl.exp(logits - tl.max(logits))
        weights /= tl.sum(tl.where(places < TOP_K, weights, 0.0) if RENORMALIZE else weights)
        tl.store(experts_ptr + token * CHOICES + places, expert, mask=places < TOP_K)
        tl.store(weights_ptr + token * CHOICES + places, weights, mask=places < TOP_K)
        if CHOICES > TOP_K:
            tl.store(experts_ptr + token * CHOICES + TOP_K, EXPERTS)
            tl.store(weights_ptr + token * CHOICES + TOP_K, tl.sigmoid(tl.sum(shared) * scale))


def add_and_route(
    residual: torch.Tensor,
    splits: torch.Tensor,
    norm: Norm,
    block: Experts,
    slot_mapping: torch.Tensor,
) -> tuple[torch.Tensor, Activations, Choices]:
    """Like `add_and_norm`, with the choices of each token. A negative slot marks padding."""
    (tokens, width), experts, fp8 = residual.shape, len(block.router), block.gate_up.fp8
    parts = triton.cdiv(width, FP8_GROUP)
    count = block.top_k + 1 if block.shared else block.top_k
    total, normed = torch.empty_like(residual), torch.empty_like(residual)
    logits = residual.new_empty(tokens, parts, experts, dtype=torch.float32)
    totals = logits.new_empty(tokens, 3, parts)
    choices = Choices(
        logits.new_empty(tokens, count, dtype=torch.int32), logits.new_empty(tokens, count)
    )
    rounded = Rounded.empty(tokens, width, fp8, residual.device) if fp8 else None
    dependent = hardware.describe(residual.device).dependent_launch
    shared = {
        "sum_ptr": total,
        "logits_ptr": logits,
        "totals_ptr": totals,
        "norm_ptr": norm.weight,
        "norm_offset": norm.offset,
        "WIDTH": width,
        "EXPERTS": experts,
        "DEPENDENT": dependent,
        "launch_pdl": dependent,
    }
    # In each grid, the last program along one axis does what is not the others' work.
    launch(
        _router_kernel,
        (parts, triton.cdiv(experts, _EXPERTS.value) + 1, triton.cdiv(tokens, _TOKENS.value)),
        residual_ptr=residual,
        splits_ptr=splits,
        router_ptr=block.router,
        shared_gate_ptr=block.shared and block.shared.gate,
        tokens=tokens,
        SPLITS=len(splits),
        **shared,
    )
    launch(
        _choose_kernel,
        (parts + 1, tokens),
        experts_ptr=choices.experts,
        weights_ptr=choices.weights,
        normed_ptr=normed,
        slots_ptr=slot_mapping,
        eps=norm.eps,
        **rounding_arguments(rounded, fp8),
        PARTS_BLOCK=triton.next_power_of_2(parts),
        EXPERTS_BLOCK=triton.next_power_of_2(experts),
        TOP_K=block.top_k,
        CHOICES=count,
        RENORMALIZE=block.renormalize,
        # Within one warp, each step of the top-k is one instruction.
        num_warps=1 if parts * experts <= 4096 else 4,
        **shared,
    )
    return total, Activations(normed, rounded=rounded), choices
