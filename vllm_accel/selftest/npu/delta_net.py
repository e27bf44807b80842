"""Gated DeltaNet's kernels at Qwen3.5's head size, against its definition (Yang et al., 2024)."""

from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional
from vllm.third_party.flash_linear_attention.ops import chunk_gated_delta_rule
from vllm.v1.worker import mamba_utils

from vllm_accel.backends.npu.kernels import convolution, recurrent, states
from vllm_accel.selftest.compare import case, expect_close, expect_equal, ints, normal
from vllm_accel.selftest.registry import check

_HYBRIDS = "hybrid models such as Qwen3.5"
_HEADS, _SIZE, _BLOCKS = 2, 128, 32
_LOG_RATE, _BIAS = torch.tensor([-4.0, 2.0]), torch.tensor([0.5, -0.5])


def _paged(device: torch.device, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A cache with gaps between its blocks, as in pages that attention shares. Block 0 is null."""
    pages = normal(_BLOCKS, 2, *shape, dtype=dtype) / 4
    pages[0] = 0
    return pages.to(device)[:, 0]


def _delta_rule(state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """The state after each token, [T, Nv, Dv, Dk], with the outputs as one more column."""
    results = []
    for q_t, k_t, v_t, g_t, beta_t in zip(*(x.float() for x in (q, k, v, g, beta)), strict=True):
        state = state * g_t.exp()[:, None, None]
        error = v_t[..., None] - state @ k_t[..., None]
        state = state + beta_t[:, None, None] * error * k_t[:, None]
        results.append(torch.cat([state, state @ q_t[..., None] / _SIZE**0.5], 2))
    return torch.stack(results)


def _inputs(tokens: int) -> tuple[list[Tensor], list[Tensor]]:
    """q, k, v, a and b as a layer has them; and q, k, v, g and beta as the rule takes them."""
    q, k = normal(2, tokens, 1, _SIZE)
    v, (a, b) = normal(tokens, _HEADS, _SIZE), normal(2, tokens, _HEADS)
    units = [functional.normalize(x.float(), dim=2) for x in (q, k)]
    g = -_LOG_RATE.exp() * functional.softplus(a + _BIAS)
    return [q, k, v, a, b], [*units, v, g, b.float().sigmoid()]


@check(_HYBRIDS)
def prompts(device: torch.device) -> None:
    """These are the only Triton kernels with matrix products, which run on the cube cores."""
    cache, bounds, blocks = _paged(device, _HEADS, _SIZE, _SIZE), [0, 70, 73], [5, 2]
    before, (_, inputs) = cache.cpu(), _inputs(bounds[-1])
    q, k, v, g, beta = (x[None].to(device) for x in inputs)
    has_state = ints([True, False], device, torch.bool)
    output, final = chunk_gated_delta_rule(
        q.bfloat16(),
        k.bfloat16(),
        v,
        g,
        beta,
        initial_state=states.gather_states(cache, ints(blocks, device), has_state),
        output_final_state=True,
        cu_seqlens=ints(bounds, device),
    )
    states.scatter_states(cache, final, ints(blocks, device))
    for (start, end), block, state in zip(
        pairwise(bounds), blocks, (before[5], 0 * before[2]), strict=True
    ):
        expected = _delta_rule(state, *(x[start:end] for x in inputs))
        expect_close(output[0, start:end], expected[..., -1], atol=2e-3, rtol=0.03)
        expect_close(cache[block], expected[-1, ..., :-1], atol=0.01, rtol=0.03)


def _check_decode(device: torch.device, width: int) -> None:
    """The second request resumes from a longer step, and the third is padding."""
    cache, lengths, accepted = _paged(device, _HEADS, _SIZE, _SIZE), [2, 2], [1, width]
    table = (1 + torch.randperm(_BLOCKS - 1))[: 3 * width].view(3, width)
    table[2] = 0
    before, (raw, inputs) = cache.cpu(), _inputs(6)
    q, k, v, a, b = (x.to(device) for x in raw)
    for x in (q, k, v, a, b):
        x[4:] = torch.nan
    bounds = [0, *accumulate(lengths)]
    output, _ = recurrent.update(
        A_log=_LOG_RATE.to(device),
        a=a,
        b=b,
        dt_bias=_BIAS.to(device),
        q=q[None],
        k=k[None],
        v=v[None],
        initial_state=cache,
        inplace_final_state=True,
        cu_seqlens=ints([*bounds, bounds[-1]], device),
        ssm_state_indices=table.int().to(device),
        num_accepted_tokens=ints([*accepted, 1], device),
        use_qk_l2norm_in_kernel=True,
    )
    after = before.clone()
    for (start, end), blocks, count in zip(pairwise(bounds), table, accepted, strict=False):
        expected = _delta_rule(before[blocks[count - 1]], *(x[start:end] for x in inputs))
        expect_close(output[0, start:end], expected[..., -1], atol=2e-3, rtol=0.03)
        after[blocks[: end - start]] = expected[..., :-1]
    expect_close(cache, after, atol=0.01, rtol=0.03)


@check(_HYBRIDS, 'set "num_speculative_tokens" to 8, which decodes on Triton kernels')
def decode(device: torch.device) -> str:
    _check_decode(device, width=4)
    state = torch.empty(1, _HEADS, _SIZE, _SIZE, device=device)
    reason = recurrent.unsupported_reason(torch.bfloat16, state, 4, 1.0)
    return f"It ran on Triton kernels, because {reason[0]}." if reason else ""


@check(f"{_HYBRIDS}, in float16 or with over 7 drafts", "draft fewer, in bfloat16")
def decode_on_triton(device: torch.device) -> None:
    _check_decode(device, width=9)


@check(_HYBRIDS)
def causal_convolution(device: torch.device) -> None:
    """A prompt, then three tokens of which two are accepted, then one more."""
    width, taps = 3 * _SIZE, normal(3 * _SIZE, 4) / 2
    cache = _paged(device, 3 + 2, width, dtype=torch.bfloat16).transpose(1, 2)
    x, block = normal(9, width), ints([3], device)
    others = cache.cpu()[4:]

    def expected(*rows: int) -> Tensor:
        history = x[list(rows)].T.float()
        convolved = functional.conv1d(history, taps[:, None].float(), padding=3, groups=width)
        return functional.silu(convolved[:, : len(rows)].T)

    with case("a prompt"):
        new = ints([False], device, torch.bool)
        bounds = ints([0, 5], device)
        output = convolution.prefill(
            x[:5].to(device).T, taps.to(device), None, cache, bounds, block, new, "silu"
        )
        expect_close(output.T, expected(*range(5)))
    for rows, accepted, history in ((x[5:8], 1, range(8)), (x[8:], 2, (*range(7), 8))):
        with case(f"a step of {len(rows)} tokens"):
            counts = ints([accepted], device), ints([0, len(rows)], device)
            output = convolution.decode(
                rows.to(device), cache, taps.to(device), None, "silu", block, *counts
            )
            expect_close(output, expected(*history)[-len(rows) :])
    expect_equal(cache[4:], others)


@check(f"prefix caching in {_HYBRIDS}", "pass --no-enable-prefix-caching")
def moves_between_blocks(device: torch.device) -> None:
    """With blocks of 4 tokens, a request goes from 6 tokens to 9, beside a pad row."""
    conv, temporal = normal(8, 6, 16).to(device), torch.randn(8, 16).to(device)
    table, both, long = ints([[1, 2, 3, 4, 5, 6]] * 2, device), (conv, temporal), torch.int64
    hooks = mamba_utils.MambaSpecDecodeGPUContext(
        state_base_addrs=ints([x.data_ptr() for x in both], device, long),
        state_block_strides=ints([x[0].nbytes for x in both], device, long),
        state_elem_sizes=ints([2, 4], device),
        state_inner_sizes=ints([16, 16], device, long),
        state_conv_widths=ints([6, 0], device),
        state_group_indices=ints([0, 0], device),
        state_dim_row_count=ints([0, 0], device),
        state_dim_row_stride=ints([0, 0], device, long),
        block_size=4,
        num_states=2,
        mamba_group_ids=[0],
        num_groups=1,
        num_accepted_tokens_snapshot=ints([0], device),
        block_table_ptrs=ints([table.data_ptr()], device, long),
        aligned_index_block_table_ptrs=ints([0], device, long),
        block_table_stride_req=6,
        is_initialized=True,
    )
    old_conv, expected, requests = conv.cpu(), temporal.cpu(), ints([0, -1], device, long)
    column, computed, accepted, old_column, offset = (ints([x], device) for x in (1, 6, 4, 0, 0))
    mamba_utils.preprocess_mamba_align_fused_kernel[(1,)](
        requests,
        column,
        computed,
        ints([0, 4, 8], device),
        accepted,
        old_column,
        offset,
        2,
        BLOCK_SIZE=8,
        MAMBA_BLOCK_SIZE=4,
    )
    hooks.run_fused_precopy(2, column, old_column, offset, requests)
    expected[3] = expected[5]  # the state after the fourth accepted token
    expect_equal(temporal, expected)
    expect_equal(conv[3, :3], old_conv[2, 3:])

    hooks.run_fused_postprocess_align(2, ints([3], device), column, computed + 3, requests)
    expected[2] = expected[4]  # the state after the eighth token, which fills a block
    expect_equal(temporal, expected)
