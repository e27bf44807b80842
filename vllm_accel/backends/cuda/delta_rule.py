"""Gated DeltaNet's recurrence, with one state for a request, or with ReplaySSM's ring beside it.

A program is one warp. It holds a few rows of one head's state in registers, in fp32, and takes a
request's tokens in turn. So one compilation serves every depth, and a shallow step costs less.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.fused_pass import Ring

# Timed on an H200 with 32 and 512 requests. With fewer registers, more states load at once.
_VALUES, _STAGES, _REGISTERS = tl.constexpr(16), tl.constexpr(4), 128


@triton.jit
def load_head(ptr, dim, SIZE: tl.constexpr):
    return tl.load(ptr + dim, mask=dim < SIZE, other=0.0).to(tl.float32)


@triton.jit
def _over_keys(x):
    return tl.sum(tl.sum(x, 0), 1)


@triton.jit(
    do_not_specialize=["index_stride", "query_len", "b_stride", "a_stride"],
    do_not_specialize_on_alignment=["indices_ptr", "starts_ptr", "b_ptr", "a_ptr"],
)
def _delta_rule_kernel(
    out_ptr,
    qkv_ptr,
    qkv_stride,
    b_ptr,
    b_stride,
    a_ptr,
    a_stride,
    log_decay_ptr,
    step_bias_ptr,
    scale,
    state_ptr,
    state_stride,
    indices_ptr,
    index_stride,
    starts_ptr,  # None if every row has `query_len` tokens
    query_len,
    updates_ptr,  # This and the next ones are those of a `Ring`, or None.
    updates_stride,
    keys_ptr,
    keys_stride,
    decays_ptr,
    decays_stride,
    oldest_ptr,
    oldest_stride,
    counts_ptr,
    counts_stride,
    RING_ROWS: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    PARTS: tl.constexpr = (VALUE_SIZE + _VALUES - 1) // _VALUES
    if DEPENDENT:
        gdc_launch_dependents()
    head, part, row = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS, tl.program_id(1)
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    # The state is [runs, values, keys of a run], so that a thread sums most of a row by itself.
    RUN: tl.constexpr = min(KEY_DIMS, 32)
    key_dim = tl.arange(0, KEY_DIMS // RUN)[:, None, None] * RUN + tl.arange(0, RUN)[None, None, :]
    value_dim, flat_dim = part * _VALUES + tl.arange(0, _VALUES), tl.arange(0, KEY_DIMS)
    is_value = value_dim < VALUE_SIZE
    block = tl.load(indices_ptr + row * index_stride).to(tl.int64)
    if starts_ptr is None:
        first = row * query_len
    else:
        first = tl.load(starts_ptr + row)
        query_len = tl.load(starts_ptr + row + 1) - first
    inside = is_value[None, :, None] & (key_dim < KEY_SIZE) & (block > 0)
    state_ptr += block * state_stride + (head * VALUE_SIZE + value_dim[None, :, None]) * KEY_SIZE
    state_ptr += key_dim
    state = tl.load(state_ptr, mask=inside, other=0.0).to(tl.float32)
    rate = tl.exp(tl.load(log_decay_ptr + head).to(tl.float32))
    step_bias = tl.load(step_bias_ptr + head).to(tl.float32)

    if updates_ptr is not None:
        updates_ptr += block * updates_stride + head * RING_ROWS * VALUE_SIZE
        keys_ptr += block * keys_stride + key_head * RING_ROWS * KEY_SIZE
        decays_ptr += block * decays_stride + head * RING_ROWS
        oldest = tl.load(oldest_ptr + block * oldest_stride)
        count = tl.load(counts_ptr + block * counts_stride, mask=block > 0, other=0)
        decayed = tl.load(decays_ptr + (oldest + count - 1) % RING_ROWS, mask=count > 0, other=0.0)
        state *= tl.exp(decayed)
        for kept in tl.range(oldest, oldest + count, num_stages=_STAGES):
            at = kept % RING_ROWS
            update = load_head(updates_ptr + at * VALUE_SIZE, value_dim, VALUE_SIZE)
            key = load_head(keys_ptr + at * KEY_SIZE, key_dim, KEY_SIZE)
            state += (update * tl.exp(decayed - tl.load(decays_ptr + at)))[None, :, None] * key
        # vLLM's commit tests the same, and then drops the rows that the state has taken in.
        if count + query_len > WINDOW:
            tl.store(state_ptr, state, mask=inside)
            decayed = 0.0

    if DEPENDENT:
        gdc_wait()
    for token in tl.range(first, first + query_len, num_stages=_STAGES):
        query_ptr = qkv_ptr + token * qkv_stride + key_head * KEY_SIZE
        value_ptr = qkv_ptr + token * qkv_stride + 2 * KEYS + head * VALUE_SIZE
        query = load_head(query_ptr, key_dim, KEY_SIZE)
        key = load_head(query_ptr + KEYS, key_dim, KEY_SIZE)
        value = load_head(value_ptr, value_dim, VALUE_SIZE)
        beta = tl.sigmoid(tl.load(b_ptr + token * b_stride + head).to(tl.float32))
        step = tl.load(a_ptr + token * a_stride + head).to(tl.float32) + step_bias
        step = rate * tl.where(step <= 20.0, tl.log(1.0 + tl.exp(step)), step)  # softplus
        decay = tl.exp(-step)
        # Sums over these two alone take copies of their own. Triton would otherwise move the whole
        # state to their layout.
        flat_query = load_head(query_ptr, flat_dim, KEY_SIZE)
        flat_key = load_head(query_ptr + KEYS, flat_dim, KEY_SIZE)
        key_scale = tl.rsqrt(tl.sum(flat_key * flat_key) + 1e-6)
        query_scale = tl.rsqrt(tl.sum(flat_query * flat_query) + 1e-6) * scale
        update = beta * (value - decay * key_scale * _over_keys(state * key))
        state = decay * state + (update * key_scale)[None, :, None] * key
        y = tl.where(block > 0, _over_keys(state * query) * query_scale, 0.0)
        tl.store(out_ptr + (token * VALUE_HEADS + head) * VALUE_SIZE + value_dim, y, mask=is_value)
        if updates_ptr is not None:
            at, decayed = (oldest + count + token - first) % RING_ROWS, decayed - step
            tl.store(updates_ptr + at * VALUE_SIZE + value_dim, update, mask=is_value & (block > 0))
            if (part == 0) & (block > 0):
                tl.store(decays_ptr + at, decayed)
                if head % (VALUE_HEADS // KEY_HEADS) == 0:
                    unit_key = flat_key * key_scale
                    tl.store(keys_ptr + at * KEY_SIZE + flat_dim, unit_key, flat_dim < KEY_SIZE)
    if updates_ptr is None:
        tl.store(state_ptr, state, mask=inside)


def delta_rule(
    out: torch.Tensor,  # [tokens, value_heads, value_size], contiguous
    qkv: torch.Tensor,  # [tokens, channels], after the convolution
    b: torch.Tensor,  # [tokens, value_heads], as is `a`
    a: torch.Tensor,
    log_decay: torch.Tensor,
    step_bias: torch.Tensor,
    recurrent: torch.Tensor,
    ring: Ring | None,
    blocks: torch.Tensor,  # [rows], 0 for padding, whose output is zeros
    starts: torch.Tensor | None,  # [rows + 1], or None if all rows have as many tokens
    scale: float,
    dependent: bool = False,
) -> None:
    """If it is `dependent`, it loads the states while the kernels ahead of it still run."""
    _, heads, value_size, key_size = recurrent.shape
    ring_arguments = {}
    for name in ("updates", "keys", "decays", "oldest", "counts"):
        ring_arguments[f"{name}_ptr"] = ring and getattr(ring, name)
        ring_arguments[f"{name}_stride"] = ring and getattr(ring, name).stride(0)
    launch(
        _delta_rule_kernel,
        (heads * triton.cdiv(value_size, _VALUES.value), len(blocks)),
        out_ptr=out,
        qkv_ptr=qkv,
        qkv_stride=qkv.stride(0),
        b_ptr=b,
        b_stride=b.stride(0),
        a_ptr=a,
        a_stride=a.stride(0),
        log_decay_ptr=log_decay,
        step_bias_ptr=step_bias,
        scale=scale,
        state_ptr=recurrent,
        state_stride=recurrent.stride(0),
        indices_ptr=blocks,
        index_stride=blocks.stride(0),
        starts_ptr=starts,
        query_len=len(qkv) // len(blocks),
        **ring_arguments,
        RING_ROWS=ring and ring.decays.shape[2],
        WINDOW=ring and ring.window,
        KEY_HEADS=(qkv.shape[1] - heads * value_size) // (2 * key_size),
        VALUE_HEADS=heads,
        KEY_SIZE=key_size,
        VALUE_SIZE=value_size,
        KEY_DIMS=triton.next_power_of_2(key_size),
        DEPENDENT=dependent,
        num_warps=1,
        maxnreg=_REGISTERS,
        launch_pdl=dependent,
    )


def replayssm_verify(
    mixed_qkv: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    A_log: torch.Tensor,
    dt_bias: torch.Tensor,
    state: torch.Tensor,
    d_cache: torch.Tensor,
    k_cache: torch.Tensor,
    g_cache: torch.Tensor,
    ring_start: torch.Tensor,
    num_committed: torch.Tensor,
    slot_indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    out: torch.Tensor,
    *,
    max_query_len: int,
    logical_window: int,
    scale: float,
) -> None:
    """`delta_rule` with the parameters of vLLM's `gdn_replayssm_verify`."""
    ring = Ring(d_cache, k_cache, g_cache, ring_start, num_committed, logical_window)
    blocks = slot_indices[: len(cu_seqlens) - 1]
    delta_rule(out, mixed_qkv, b, a, A_log, dt_bias, state, ring, blocks, cu_seqlens, scale)
