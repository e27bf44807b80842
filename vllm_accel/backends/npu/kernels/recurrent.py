"""Gated DeltaNet's decode steps on `npu_recurrent_gated_delta_rule`, where its limits allow.

CANN's page allows a float32 state with gaps between its blocks, as vLLM's cache has. torch_npu's
page allows neither, and no page names the release that changed. So each process tries the
operator once against the CPU. vLLM's Triton kernels serve what the operator cannot.
"""

from functools import cache, partial

import torch
import torch_npu
from torch import Tensor
from vllm.third_party.flash_linear_attention.ops import fused_recurrent, fused_sigmoid_gating
from vllm.triton_utils import tl, triton

from vllm_accel.observability.startup import note_downgrade

# The operator's limits, for one request.
_MAX_TOKENS, _MAX_HEADS, _MAX_HEAD_SIZE = 8, 256, 512
_COPY_BLOCK = 4096
# Wrapped, because registering a replacement rebinds every plain reference to the original.
_triton_update = partial(fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update)
_triton_packed_decode = partial(fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode)


def update(
    *,
    A_log: Tensor,  # [Nv], as is `dt_bias`
    a: Tensor,  # [T, Nv], as is `b`
    b: Tensor,
    dt_bias: Tensor,
    q: Tensor,  # [1, T, Nk, Dk], as is `k`
    k: Tensor,
    v: Tensor,  # [1, T, Nv, Dv], as is the first result
    initial_state: Tensor,  # [num_blocks, Nv, Dv, Dk], changed in place
    inplace_final_state: bool,
    cu_seqlens: Tensor,  # [num_reqs + 1]
    ssm_state_indices: Tensor,  # [num_reqs] or [num_reqs, k + 1]: a block for each token
    use_qk_l2norm_in_kernel: bool,
    num_accepted_tokens: Tensor | None = None,  # [num_reqs], of each request's last step
    beta_scale: float = 1.0,
    beta: float = 1.0,  # of the softplus, as is `threshold`
    threshold: float = 20.0,
    is_kda: bool = False,
) -> tuple[Tensor, Tensor]:
    assert inplace_final_state and use_qk_l2norm_in_kernel
    assert (beta, threshold, is_kda) == (1, 20, False)
    # vLLM's warm-up gives `a` and `b` a batch dimension, and each block as one padded row.
    a, b, shape = a.flatten(0, -2), b.flatten(0, -2), torch.Size([*v.shape[2:], k.shape[3]])
    state = initial_state.flatten(1)[:, : shape.numel()].unflatten(1, shape)
    blocks = ssm_state_indices if ssm_state_indices.dim() == 2 else ssm_state_indices[:, None]
    if _fits(a, state, blocks.shape[1], beta_scale):
        q, k, v = (x[0].flatten(1) for x in (q, k, v))
        blocks = blocks[: len(cu_seqlens) - 1]
        output = _run(q, k, v, A_log, a, b, dt_bias, state, blocks, cu_seqlens, num_accepted_tokens)
        return output[None], state
    result: tuple[Tensor, Tensor] = _triton_update(
        A_log,
        a,
        b,
        dt_bias,
        q,
        k,
        v,
        initial_state=state,
        cu_seqlens=cu_seqlens,
        ssm_state_indices=ssm_state_indices,
        num_accepted_tokens=num_accepted_tokens,
        use_qk_l2norm_in_kernel=True,
        beta_scale=beta_scale,
    )
    return result


def packed_decode(
    *,
    mixed_qkv: Tensor,  # [num_reqs, 2 * Nk * Dk + Nv * Dv]
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    scale: float,
    initial_state: Tensor,
    out: Tensor,  # [num_reqs, 1, Nv, Dv]
    ssm_state_indices: Tensor,  # [num_reqs]
    use_qk_l2norm_in_kernel: bool,
) -> None:
    """One token for each request, in an engine that has no drafter."""
    state = initial_state
    assert use_qk_l2norm_in_kernel and scale == state.shape[3] ** -0.5
    if not _fits(a, state, 1, 1.0):
        _triton_packed_decode(
            mixed_qkv, a, b, A_log, dt_bias, scale, state, out, ssm_state_indices, True
        )
        return
    values = state.shape[1] * state.shape[2]
    keys = (mixed_qkv.shape[1] - values) // 2
    q, k, v = mixed_qkv.split([keys, keys, values], 1)
    out[:, 0] = _run(q, k, v, A_log, a, b, dt_bias, state, ssm_state_indices[:, None], None, None)


def _fits(a: Tensor, state: Tensor, max_tokens: int, beta_scale: float) -> bool:
    if reason := unsupported_reason(a.dtype, state, max_tokens, beta_scale):
        cause, hint = reason
        note_downgrade(f"Gated DeltaNet decodes on Triton kernels, because {cause}", hint)
        return False
    # The operator wants a block for each token. Only a batch that is made up for profiling or
    # capture, and that the cache could never hold, has more tokens.
    return len(a) <= len(state)


def unsupported_reason(
    dtype: torch.dtype, state: Tensor, max_tokens: int, beta_scale: float
) -> tuple[str, str] | None:
    """Why the operator cannot serve this layer, and what would let it."""
    if dtype != torch.bfloat16 or state.dtype not in (torch.bfloat16, torch.float32):
        return "torch_npu's operator takes no float16", "Pass --dtype bfloat16."
    if max_tokens > _MAX_TOKENS:
        most = _MAX_TOKENS - 1
        return f"torch_npu's operator stops at {most} drafts", f"Draft {most} tokens or fewer."
    if beta_scale != 1 or state.shape[1] > _MAX_HEADS or max(state.shape[2:]) > _MAX_HEAD_SIZE:
        return "this model's heads are beyond torch_npu's operator", "Only speed is affected."
    if fault := _operator_fault(state.dtype, state.device):
        return f"this CANN's operator {fault}", "A later CANN may have it."
    return None


@cache
def _operator_fault(dtype: torch.dtype, device: torch.device) -> str | None:
    """Waits for the device. vLLM runs every batch eagerly before it captures it."""
    generator = torch.Generator().manual_seed(0)
    pages = torch.randn(8, 2, 2, 128, 128, generator=generator, device="cpu", dtype=dtype)
    on_device, unit = pages.to(device), pages.new_zeros(5, 2, 128, dtype=torch.bfloat16)
    unit[..., 0] = 1
    # Two requests of two heads, whose states lie at an offset in their pages. The second
    # resumes from the block of its second token.
    lengths, accepted, blocks = [2, 3], [1, 2], [5, 2, 7, 1, 4]
    expected = pages.float().clone()
    for own_blocks, first in ((blocks[:2], 5), (blocks[2:], 1)):
        state = pages[first, 1].float()
        for block in own_blocks:
            # The state decays by 1/e, and its first column then moves halfway to `unit`.
            state = state / torch.e
            state[..., 0] = (state[..., 0] + unit[0]) / 2
            expected[block, 1] = state
    ones = torch.ones(5, 2, dtype=torch.float32, device=device)
    try:
        torch_npu.npu_recurrent_gated_delta_rule(
            unit[:, :1].contiguous().to(device),
            unit[:, :1].contiguous().to(device),
            unit.to(device),
            on_device[:, 1],
            beta=ones.bfloat16() / 2,
            scale=1.0,
            actual_seq_lengths=ones.new_tensor(lengths, dtype=torch.int32),
            ssm_state_indices=ones.new_tensor(blocks, dtype=torch.int32),
            num_accepted_tokens=ones.new_tensor(accepted, dtype=torch.int32),
            g=-ones,
        )
        actual = on_device.cpu().float()
    except RuntimeError as error:
        return f"refuses a paged {dtype} state ({str(error).strip().splitlines()[0][:200]})"
    # Tight enough in float32 to notice a state that went through bfloat16.
    rounding = 1e-4 if dtype == torch.float32 else 2e-2
    right = torch.allclose(actual, expected, atol=rounding, rtol=rounding)
    return None if right else f"gives wrong results with a paged {dtype} state"


def _run(
    q: Tensor,  # [T, Nk * Dk], as is `k`
    k: Tensor,
    v: Tensor,  # [T, Nv * Dv]
    A_log: Tensor,
    a: Tensor,
    b: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    blocks: Tensor,  # [num_reqs, max tokens]
    query_start_loc: Tensor | None,  # None for one token each
    accepted: Tensor | None,
) -> Tensor:
    tokens, num_reqs, (heads, value_size, key_size) = len(v), len(blocks), state.shape[1:]
    key_heads = k.shape[1] // key_size
    query, key = (q.new_empty(tokens, key_heads, key_size) for _ in range(2))
    value, beta = v.new_empty(tokens, heads, value_size), v.new_empty(tokens, heads)
    g = v.new_empty(tokens, heads, dtype=torch.float32)
    token_blocks, lengths, new_accepted = (
        v.new_empty(size, dtype=torch.int32) for size in (tokens, num_reqs, num_reqs)
    )
    prepare_kernel[(num_reqs,)](
        query,
        key,
        value,
        g,
        beta,
        token_blocks,
        lengths,
        new_accepted,
        q,
        q.stride(0),
        k,
        k.stride(0),
        v,
        v.stride(0),
        a,
        a.stride(0),
        b,
        b.stride(0),
        A_log,
        dt_bias,
        state,
        state.stride(0),
        blocks,
        blocks.stride(0),
        query_start_loc,
        accepted,
        tokens // num_reqs,
        key_heads,
        key_size,
        heads,
        value_size,
        triton.next_power_of_2(key_heads),
        triton.next_power_of_2(key_size),
        triton.next_power_of_2(heads),
        _COPY_BLOCK,
    )
    output: Tensor = torch_npu.npu_recurrent_gated_delta_rule(
        query,
        key,
        value,
        state,
        beta=beta,
        scale=key_size**-0.5,
        actual_seq_lengths=lengths,
        ssm_state_indices=token_blocks,
        num_accepted_tokens=new_accepted,
        g=g,
    )
    return output


@triton.jit
def _normalise(
    to_ptr: tl.tensor,
    from_ptr: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr,
) -> None:
    heads, columns = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    offsets, inside = heads * SIZE + columns, (heads < HEADS) & (columns < SIZE)
    x = tl.where(real, tl.load(from_ptr + offsets, inside, other=0).to(tl.float32), 0.0)
    tl.store(to_ptr + offsets, x * tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None], inside)


@triton.jit(
    do_not_specialize=[
        "a_ptr",
        "a_stride",
        "b_ptr",
        "b_stride",
        "blocks_ptr",
        "query_start_loc_ptr",
        "accepted_ptr",
        "pad_length",
    ]
)
def prepare_kernel(
    # The operator's arguments, which are all written.
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    token_blocks_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    new_accepted_ptr: tl.tensor,
    q_ptr: tl.tensor,
    q_stride: tl.tensor,
    k_ptr: tl.tensor,
    k_stride: tl.tensor,
    v_ptr: tl.tensor,
    v_stride: tl.tensor,
    a_ptr: tl.tensor,
    a_stride: tl.tensor,
    b_ptr: tl.tensor,
    b_stride: tl.tensor,
    log_rate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    state_ptr: tl.tensor,
    state_stride: tl.tensor,
    blocks_ptr: tl.tensor,
    blocks_stride: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    pad_length: tl.tensor,
    NK: tl.constexpr,
    DK: tl.constexpr,
    NV: tl.constexpr,
    DV: tl.constexpr,
    NK_BLOCK: tl.constexpr,
    DK_BLOCK: tl.constexpr,
    NV_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Normalise queries and keys, compute the gates, and bring a request within the limits."""
    request = tl.program_id(0)
    start, length = request * pad_length, pad_length
    blocks_ptr += request * blocks_stride
    first_block = tl.load(blocks_ptr).to(tl.int64)
    real = first_block > 0
    if query_start_loc_ptr is not None:
        # vLLM pads a uniform batch with empty requests, and the operator takes none. Each gets
        # its share of the pad tokens, as zeros that leave the null block's zeros as they are.
        given_start = tl.load(query_start_loc_ptr + request)
        given_length = tl.load(query_start_loc_ptr + request + 1) - given_start
        real = real & (given_length > 0)
        start = tl.where(given_length > 0, given_start, start)
        length = tl.where(given_length > 0, given_length, length)
    tl.store(lengths_ptr + request, length)

    if accepted_ptr is None:
        tl.store(new_accepted_ptr + request, 1)
    else:
        accepted = tl.where(real, tl.load(accepted_ptr + request), 1)
        tl.store(new_accepted_ptr + request, tl.where(accepted > length, 1, accepted))
        # The operator looks for the last accepted state among this step's blocks only. After a
        # longer step it is moved to the first, which this step overwrites anyway.
        if accepted > length:
            source = tl.load(blocks_ptr + accepted - 1).to(tl.int64)
            for at in range(0, NV * DV * DK, BLOCK):
                part = at + tl.arange(0, BLOCK)
                held = tl.load(state_ptr + source * state_stride + part, part < NV * DV * DK)
                tl.store(state_ptr + first_block * state_stride + part, held, part < NV * DV * DK)

    heads = tl.arange(0, NV_BLOCK)
    rate = tl.exp(tl.load(log_rate_ptr + heads, heads < NV, other=0).to(tl.float32))
    bias = tl.load(bias_ptr + heads, heads < NV, other=0).to(tl.float32)
    for step in range(length):
        token = start + step
        tl.store(token_blocks_ptr + token, tl.where(real, tl.load(blocks_ptr + step), 0))
        row = token * (NK * DK)
        _normalise(query_ptr + row, q_ptr + token * q_stride, real, NK, DK, NK_BLOCK, DK_BLOCK)
        _normalise(key_ptr + row, k_ptr + token * k_stride, real, NK, DK, NK_BLOCK, DK_BLOCK)
        for at in range(0, NV * DV, BLOCK):
            columns = at + tl.arange(0, BLOCK)
            v = tl.load(v_ptr + token * v_stride + columns, columns < NV * DV).to(tl.float32)
            v = tl.where(real, v, 0.0)
            tl.store(value_ptr + token * (NV * DV) + columns, v, columns < NV * DV)

        a = tl.load(a_ptr + token * a_stride + heads, heads < NV, other=0).to(tl.float32) + bias
        b = tl.load(b_ptr + token * b_stride + heads, heads < NV, other=0).to(tl.float32)
        softplus = tl.where(a <= 20.0, tl.log(1 + tl.exp(a)), a)
        tl.store(g_ptr + token * NV + heads, tl.where(real, -rate * softplus, -1.0), heads < NV)
        tl.store(beta_ptr + token * NV + heads, tl.where(real, tl.sigmoid(b), 0.5), heads < NV)
