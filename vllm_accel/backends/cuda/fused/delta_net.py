"""Gated DeltaNet between its projections, for requests with one token or with drafts."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.delta_rule import delta_rule, load_head
from vllm_accel.backends.cuda.fused.convolution import convolve
from vllm_accel.backends.cuda.fused.matmul import Activations
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.cuda.rounding import Rounded, scale_for, to_fp8
from vllm_accel.backends.fused_pass import FP8_GROUP, DeltaRule, Fp8, LayerState


@triton.jit
def _gated_norm_kernel(
    y_ptr,  # [tokens, heads, SIZE], replaced by the result
    gates_ptr,
    gates_stride,
    norm_ptr,
    eps,
    rounded_ptr,
    rounded_scales_ptr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    if DEPENDENT:
        gdc_launch_dependents()
    head, token, dim = tl.program_id(0), tl.program_id(1), tl.arange(0, DIMS)
    row = token * tl.num_programs(0) + head
    norm = load_head(norm_ptr, dim, SIZE)
    if DEPENDENT:
        gdc_wait()
    y = load_head(y_ptr + row * SIZE, dim, SIZE)
    gate = load_head(gates_ptr + token * gates_stride + head * SIZE, dim, SIZE)
    gate = tl.where(y == 0, 0.0, gate)  # Padding has zeros, and its gates may be anything.
    y *= tl.rsqrt(tl.sum(y * y) / SIZE + eps) * norm * gate * tl.sigmoid(gate)
    tl.store(y_ptr + row * SIZE + dim, y, mask=dim < SIZE)
    if rounded_ptr is not None:
        scale = scale_for(tl.max(tl.abs(y)))
        tl.store(rounded_scales_ptr + row, scale)
        tl.store(rounded_ptr + row * SIZE + dim, to_fp8(y, scale))


def step(
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    rule: DeltaRule,
    state: LayerState,
    query_len: int,
    fp8: Fp8 | None,
) -> Activations:
    """Update `state`. Returns the input of an output projection that rounds as `fp8` says."""
    tokens, (_, heads, value_size, key_size) = len(qkvz), state.recurrent.shape
    channels, dependent = len(rule.convolution), hardware.describe(qkvz.device).dependent_launch
    out, rounded = qkvz.new_empty(tokens, heads * value_size), None
    if fp8 and fp8.grouped and value_size == FP8_GROUP:
        rounded = Rounded.empty(tokens, heads * value_size, fp8, qkvz.device)
    convolve(qkvz, rule.convolution, state, query_len)
    delta_rule(
        out,
        qkv=qkvz[:, :channels],
        b=ba[:, :heads],
        a=ba[:, heads:],
        log_decay=rule.log_decay,
        step_bias=rule.step_bias,
        recurrent=state.recurrent,
        ring=state.ring,
        blocks=state.blocks[: tokens // query_len],
        starts=None,
        scale=key_size**-0.5,
        dependent=dependent,
    )
    launch(
        _gated_norm_kernel,
        (heads, tokens),
        y_ptr=out,
        gates_ptr=qkvz[:, channels:],
        gates_stride=qkvz.stride(0),
        norm_ptr=rule.norm.weight,
        eps=rule.norm.eps,
        rounded_ptr=rounded and rounded.values,
        rounded_scales_ptr=rounded and rounded.scales,
        SIZE=value_size,
        DIMS=triton.next_power_of_2(value_size),
        DEPENDENT=dependent,
        num_warps=1,
        launch_pdl=dependent,
    )
    return Activations(out, rounded=rounded)
