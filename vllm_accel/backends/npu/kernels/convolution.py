"""Gated DeltaNet's causal convolution of four taps, with SiLU.

A request's state is a window of its latest inputs. After a prefill it holds the last three.
After a decode step it holds the two before that step and then all of the step's own, so the
next step finds its three at the offset of the last accepted token.
"""

import torch
from vllm.triton_utils import tl, triton

_CHANNELS = 512
_TOKENS = 16


@triton.jit
def _load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["num_tokens"])
def _all_tokens_kernel(
    x_ptr: tl.tensor,  # [num_tokens, DIM]
    x_stride: tl.tensor,
    taps_ptr: tl.tensor,  # [4, DIM]
    out_ptr: tl.tensor,  # [num_tokens, DIM]
    num_tokens: tl.tensor,
    DIM: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Takes the batch for one sequence, which is wrong for each request's first three tokens."""
    oldest = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    inside = (oldest < num_tokens - 3) & (channels < DIM)
    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tap in tl.static_range(4):
        weight = _load(taps_ptr + tap * DIM + channels, channels < DIM)
        total += weight * _load(x_ptr + (oldest + tap) * x_stride + channels, inside)
    tl.store(out_ptr + (oldest + 3) * DIM + channels, total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=["starts_ptr", "blocks_ptr", "blocks_stride", "resume_ptr"])
def _from_state_kernel(
    x_ptr: tl.tensor,  # [num_tokens, DIM]
    x_stride: tl.tensor,
    taps_ptr: tl.tensor,  # [4, DIM]
    out_ptr: tl.tensor,  # [num_tokens, DIM]
    cache_ptr: tl.tensor,  # [num_blocks, 3 + k, DIM]
    cache_stride: tl.tensor,
    starts_ptr: tl.tensor,  # [num_reqs + 1], or None for one token each
    blocks_ptr: tl.tensor,  # [num_reqs]; a pad row has the null block
    blocks_stride: tl.tensor,
    resume_ptr: tl.tensor,  # [num_reqs]: whether a prefill has a state, or the accepted tokens
    PREFILL: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """All tokens of a decode step, or the first three of a prefill, and the new state."""
    row = tl.program_id(0)
    start, end = row, row + 1
    if starts_ptr is not None:
        start, end = tl.load(starts_ptr + row), tl.load(starts_ptr + row + 1)
    block = tl.load(blocks_ptr + row * blocks_stride)
    if (block == 0) | (start == end):
        return
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channels < DIM
    state_ptr = cache_ptr + block.to(tl.int64) * cache_stride + channels
    window_ptr = state_ptr
    if not PREFILL and resume_ptr is not None:
        window_ptr = state_ptr + (tl.load(resume_ptr + row) - 1) * DIM
    a = _load(window_ptr, inside)
    b = _load(window_ptr + DIM, inside)
    c = _load(window_ptr + 2 * DIM, inside)
    stop = end
    if PREFILL:
        stop = tl.minimum(end, start + 3)
        if tl.load(resume_ptr + row) == 0:
            a = tl.zeros((CHANNELS,), tl.float32)
            b, c = a, a
    else:
        tl.store(state_ptr, b, inside)
        tl.store(state_ptr + DIM, c, inside)

    for_a, for_b = _load(taps_ptr + channels, inside), _load(taps_ptr + DIM + channels, inside)
    for_c = _load(taps_ptr + 2 * DIM + channels, inside)
    for_x = _load(taps_ptr + 3 * DIM + channels, inside)
    for token in range(start, stop):
        x = _load(x_ptr + token * x_stride + channels, inside)
        total = for_a * a + for_b * b + for_c * c + for_x * x
        tl.store(out_ptr + token * DIM + channels, total * tl.sigmoid(total), inside)
        if not PREFILL:
            tl.store(state_ptr + (2 + token - start) * DIM, x, inside)
        a, b, c = b, c, x

    if PREFILL:
        if stop < end:
            a = _load(x_ptr + (end - 3) * x_stride + channels, inside)
            b = _load(x_ptr + (end - 2) * x_stride + channels, inside)
            c = _load(x_ptr + (end - 1) * x_stride + channels, inside)
        tl.store(state_ptr, a, inside)
        tl.store(state_ptr + DIM, b, inside)
        tl.store(state_ptr + 2 * DIM, c, inside)


def _convolve(
    x: torch.Tensor,  # [num_tokens, dim]
    weight: torch.Tensor,  # [dim, 4]
    cache: torch.Tensor,  # [num_blocks, dim, 3 + k], with `dim` innermost in memory
    starts: torch.Tensor | None,
    blocks: torch.Tensor,
    resume: torch.Tensor | None,
    prefill: bool,
) -> torch.Tensor:
    (num_tokens, dim), out = x.shape, x.new_empty(x.shape)
    assert weight.shape[1] == 4 and x.stride(1) == cache.stride(1) == 1
    taps, parts = weight.T.contiguous(), triton.cdiv(dim, _CHANNELS)
    if prefill:
        _all_tokens_kernel[triton.cdiv(num_tokens, _TOKENS), parts](
            x, x.stride(0), taps, out, num_tokens, dim, _TOKENS, _CHANNELS
        )
    _from_state_kernel[len(blocks), parts](
        x,
        x.stride(0),
        taps,
        out,
        cache,
        cache.stride(0),
        starts,
        blocks,
        blocks.stride(0),
        resume,
        PREFILL=prefill,
        DIM=dim,
        CHANNELS=_CHANNELS,
    )
    return out


def prefill(
    x: torch.Tensor,  # [dim, num_tokens], as is the result
    weight: torch.Tensor,
    bias: None,
    conv_states: torch.Tensor,
    query_start_loc: torch.Tensor,
    cache_indices: torch.Tensor,
    has_initial_state: torch.Tensor,
    activation: str,
    **_: object,
) -> torch.Tensor:
    assert bias is None and activation == "silu"
    return _convolve(
        x.T, weight, conv_states, query_start_loc, cache_indices, has_initial_state, prefill=True
    ).T


def decode(
    x: torch.Tensor,  # [num_tokens, dim]
    conv_state: torch.Tensor,
    weight: torch.Tensor,
    bias: None,
    activation: str,
    conv_state_indices: torch.Tensor,
    num_accepted_tokens: torch.Tensor | None = None,
    query_start_loc: torch.Tensor | None = None,
    **_: object,
) -> torch.Tensor:
    assert bias is None and activation == "silu"
    return _convolve(
        x,
        weight,
        conv_state,
        query_start_loc,
        conv_state_indices,
        num_accepted_tokens,
        prefill=False,
    )
