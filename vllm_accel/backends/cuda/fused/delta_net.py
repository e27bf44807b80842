"""Gated DeltaNet between its projections, for one token of each request and no drafts.

Both kernels load their states while the projection ahead of them still runs.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.matmul import Activations
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.cuda.rounding import Rounded, scale_for, to_fp8
from vllm_accel.backends.fused_pass import FP8_GROUP, DeltaRule, Fp8, LayerState

_CHANNELS_BLOCK = 256


@triton.jit(do_not_specialize=["index_stride"], do_not_specialize_on_alignment=["indices_ptr"])
def _convolve_kernel(
    qkvz_ptr,  # [tokens, WIDTH], whose first CHANNELS are replaced
    weight_ptr,
    state_ptr,
    block_stride,
    channel_stride,
    tap_stride,
    indices_ptr,
    index_stride,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    if DEPENDENT:
        gdc_launch_dependents()
    channel, token = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    block = tl.load(indices_ptr + token * index_stride).to(tl.int64)
    inside = (channel < CHANNELS) & (block > 0)
    state_ptr += block * block_stride + channel * channel_stride
    weight_ptr += channel * TAPS
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS - 1):
        earlier = tl.load(state_ptr + tap * tap_stride, mask=inside, other=0.0)
        total += earlier.to(tl.float32) * tl.load(weight_ptr + tap, mask=inside, other=0.0)
        if tap > 0:
            tl.store(state_ptr + (tap - 1) * tap_stride, earlier, mask=inside)
    last_weight = tl.load(weight_ptr + TAPS - 1, mask=inside, other=0.0)
    if DEPENDENT:
        gdc_wait()
    x = tl.load(qkvz_ptr + token * WIDTH + channel, mask=inside, other=0.0)
    tl.store(state_ptr + (TAPS - 2) * tap_stride, x, mask=inside)
    total += x.to(tl.float32) * last_weight
    tl.store(qkvz_ptr + token * WIDTH + channel, total * tl.sigmoid(total), mask=inside)


@triton.jit
def _load_head(ptr, dim, SIZE: tl.constexpr):
    return tl.load(ptr + dim, mask=dim < SIZE, other=0.0).to(tl.float32)


@triton.jit
def _over_keys(x):
    return tl.sum(tl.sum(x, 0), 1)


@triton.jit(do_not_specialize=["index_stride"], do_not_specialize_on_alignment=["indices_ptr"])
def _delta_rule_kernel(
    out_ptr,  # [tokens, value heads, VALUE_SIZE]
    rounded_ptr,
    rounded_scales_ptr,
    qkvz_ptr,
    ba_ptr,
    log_decay_ptr,
    step_bias_ptr,
    norm_ptr,
    eps,
    state_ptr,
    block_stride,
    indices_ptr,
    index_stride,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    VALUE_DIMS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """A program takes one value head of one token, through the gated norm."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    VALUES: tl.constexpr = VALUE_HEADS * VALUE_SIZE
    if DEPENDENT:
        gdc_launch_dependents()
    head, token = tl.program_id(0), tl.program_id(1)
    # The state is [runs, values, keys of a run], so that a thread sums most of a row by itself.
    RUN: tl.constexpr = min(KEY_DIMS, 32)
    key_dim = tl.arange(0, KEY_DIMS // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    value_dim = tl.arange(0, VALUE_DIMS)
    block = tl.load(indices_ptr + token * index_stride).to(tl.int64)
    inside = (value_dim[None, :, None] < VALUE_SIZE) & (key_dim < KEY_SIZE) & (block > 0)
    state_ptr += block * block_stride + (head * VALUE_SIZE + value_dim[None, :, None]) * KEY_SIZE
    state = tl.load(state_ptr + key_dim, mask=inside, other=0.0).to(tl.float32)
    rate = tl.exp(tl.load(log_decay_ptr + head).to(tl.float32))
    step_bias = tl.load(step_bias_ptr + head).to(tl.float32)
    norm = _load_head(norm_ptr, value_dim, VALUE_SIZE)
    qkvz_ptr += token * 2 * (KEYS + VALUES)
    query_ptr = qkvz_ptr + head // (VALUE_HEADS // KEY_HEADS) * KEY_SIZE
    value_ptr = qkvz_ptr + 2 * KEYS + head * VALUE_SIZE
    ba_ptr += token * 2 * VALUE_HEADS + head
    if DEPENDENT:
        gdc_wait()
    query = _load_head(query_ptr, key_dim, KEY_SIZE)
    key = _load_head(query_ptr + KEYS, key_dim, KEY_SIZE)
    value = _load_head(value_ptr, value_dim, VALUE_SIZE)
    gate = _load_head(value_ptr + VALUES, value_dim, VALUE_SIZE)
    beta = tl.sigmoid(tl.load(ba_ptr).to(tl.float32))
    step = tl.load(ba_ptr + VALUE_HEADS).to(tl.float32) + step_bias
    step = tl.where(step <= 20.0, tl.log(1.0 + tl.exp(step)), step)  # softplus
    key *= tl.rsqrt(_over_keys(key * key) + 1e-6)[None, :, None]
    state *= tl.exp(-rate * step)
    state += (beta * (value - _over_keys(state * key)))[None, :, None] * key
    tl.store(state_ptr + key_dim, state, mask=inside)
    y = _over_keys(state * query) * tl.rsqrt((_over_keys(query * query) + 1e-6) * KEY_SIZE)
    y *= tl.rsqrt(tl.sum(y * y) / VALUE_SIZE + eps) * norm * gate * tl.sigmoid(gate)
    y = tl.where(block > 0, y, 0.0)
    row = token * VALUE_HEADS + head
    tl.store(out_ptr + row * VALUE_SIZE + value_dim, y, mask=value_dim < VALUE_SIZE)
    if rounded_ptr is not None:
        scale = scale_for(tl.max(tl.abs(y)))
        tl.store(rounded_scales_ptr + row, scale)
        tl.store(rounded_ptr + row * VALUE_SIZE + value_dim, to_fp8(y, scale))


def step(
    qkvz: torch.Tensor, ba: torch.Tensor, rule: DeltaRule, state: LayerState, fp8: Fp8 | None
) -> Activations:
    """Update `state`. Returns the input of an output projection that rounds as `fp8` says."""
    (tokens, width), (channels, taps) = qkvz.shape, rule.convolution.shape
    _, heads, value_size, key_size = state.recurrent.shape
    dependent = hardware.describe(qkvz.device).dependent_launch
    shared = {
        "qkvz_ptr": qkvz,
        "indices_ptr": state.blocks,
        "index_stride": state.blocks.stride(0),
        "DEPENDENT": dependent,
        "num_warps": 8,
        "launch_pdl": dependent,
    }
    launch(
        _convolve_kernel,
        (triton.cdiv(channels, _CHANNELS_BLOCK), tokens),
        weight_ptr=rule.convolution,
        state_ptr=state.convolution,
        block_stride=state.convolution.stride(0),
        channel_stride=state.convolution.stride(1),
        tap_stride=state.convolution.stride(2),
        WIDTH=width,
        CHANNELS=channels,
        TAPS=taps,
        BLOCK=_CHANNELS_BLOCK,
        **shared,
    )
    out, rounded = qkvz.new_empty(tokens, heads * value_size), None
    if fp8 and fp8.grouped and value_size == FP8_GROUP:
        rounded = Rounded.empty(tokens, heads * value_size, fp8, qkvz.device)
    launch(
        _delta_rule_kernel,
        (heads, tokens),
        out_ptr=out,
        rounded_ptr=rounded and rounded.values,
        rounded_scales_ptr=rounded and rounded.scales,
        ba_ptr=ba,
        log_decay_ptr=rule.log_decay,
        step_bias_ptr=rule.step_bias,
        norm_ptr=rule.norm.weight,
        eps=rule.norm.eps,
        state_ptr=state.recurrent,
        block_stride=state.recurrent.stride(0),
        KEY_HEADS=(channels - heads * value_size) // (2 * key_size),
        VALUE_HEADS=heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEY_DIMS=triton.next_power_of_2(key_size),
        VALUE_DIMS=triton.next_power_of_2(value_size),
        **shared,
    )
    return Activations(out, rounded=rounded)
