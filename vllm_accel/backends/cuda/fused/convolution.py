"""Gated DeltaNet's convolution. It loads its state while the projection ahead of it still runs."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.fused_pass import LayerState

_CHANNELS_BLOCK = 256


@triton.jit(
    do_not_specialize=["index_stride"],
    do_not_specialize_on_alignment=["indices_ptr", "accepted_ptr"],
)
def _convolve_kernel(
    qkvz_ptr,  # [tokens, WIDTH], whose first CHANNELS are replaced
    weight_ptr,
    state_ptr,
    block_stride,
    channel_stride,
    tap_stride,
    indices_ptr,
    index_stride,
    accepted_ptr,
    QUERY_LEN: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    if DEPENDENT:
        gdc_launch_dependents()
    channel, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    block = tl.load(indices_ptr + row * index_stride).to(tl.int64)
    inside = (channel < CHANNELS) & (block > 0)
    state_ptr += block * block_stride + channel * channel_stride
    qkvz_ptr += row * QUERY_LEN * WIDTH + channel
    # The state also holds the last step's drafts. The window ends with the last accepted one.
    first = 0 if accepted_ptr is None else tl.load(accepted_ptr + row) - 1
    inputs, weights = (), ()
    for tap in tl.static_range(TAPS - 1):
        inputs += (tl.load(state_ptr + (first + tap) * tap_stride, mask=inside, other=0.0),)
    for tap in tl.static_range(TAPS):
        weights += (tl.load(weight_ptr + channel * TAPS + tap, mask=inside, other=0.0),)
    if DEPENDENT:
        gdc_wait()
    for token in tl.static_range(QUERY_LEN):
        inputs += (tl.load(qkvz_ptr + token * WIDTH, mask=inside, other=0.0),)
    for token in tl.static_range(QUERY_LEN):
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            total += inputs[token + tap].to(tl.float32) * weights[tap]
        tl.store(qkvz_ptr + token * WIDTH, total * tl.sigmoid(total), mask=inside)
    for place in tl.static_range(TAPS - 2 + QUERY_LEN):
        tl.store(state_ptr + place * tap_stride, inputs[place + 1], mask=inside)


def convolve(qkvz: torch.Tensor, weight: torch.Tensor, state: LayerState, query_len: int) -> None:
    """Replace the queries, keys and values of `qkvz`, and update the convolution's state."""
    (tokens, width), (channels, taps) = qkvz.shape, weight.shape
    dependent = hardware.describe(qkvz.device).dependent_launch
    launch(
        _convolve_kernel,
        (triton.cdiv(channels, _CHANNELS_BLOCK), tokens // query_len),
        qkvz_ptr=qkvz,
        weight_ptr=weight,
        state_ptr=state.convolution,
        block_stride=state.convolution.stride(0),
        channel_stride=state.convolution.stride(1),
        tap_stride=state.convolution.stride(2),
        indices_ptr=state.blocks,
        index_stride=state.blocks.stride(0),
        accepted_ptr=state.accepted,
        QUERY_LEN=query_len,
        WIDTH=width,
        CHANNELS=channels,
        TAPS=taps,
        BLOCK=_CHANNELS_BLOCK,
        DEPENDENT=dependent,
        num_warps=8,
        launch_pdl=dependent,
    )
