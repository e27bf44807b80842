"""`npu_recurrent_gated_delta_rule`, as CANN's own page describes it.

That page allows a float32 state with gaps between its blocks. torch_npu's page is older.
"""

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import Rules

_RULES = Rules(
    "npu_recurrent_gated_delta_rule",
    source="hicann/ops-transformer, attention/recurrent_gated_delta_rule",
)
_MAX_TOKENS, _MAX_HEADS, _MAX_HEAD_SIZE = 8, 256, 512


def check_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    g: Tensor,
    num_accepted_tokens: Tensor | None = None,
    **others: object,
) -> None:
    rules = _RULES
    rules.no_others(others)
    rules.dtype([torch.bfloat16], query=query, key=key, value=value, beta=beta)
    rules.dtype([torch.bfloat16, torch.float32], state=state)
    rules.dtype([torch.float32], g=g)
    accepted = actual_seq_lengths if num_accepted_tokens is None else num_accepted_tokens
    rules.dtype(
        [torch.int32],
        actual_seq_lengths=actual_seq_lengths,
        ssm_state_indices=ssm_state_indices,
        num_accepted_tokens=accepted,
    )
    rules.require(query.dim() == value.dim() == 3, "`query` and `value` must be [T, N, D]")
    (tokens, key_heads, key_size), (_, heads, value_size) = query.shape, value.shape
    rules.require(
        key.shape == query.shape
        and len(value) == tokens
        and beta.shape == g.shape == (tokens, heads)
        and state.shape[1:] == (heads, value_size, key_size)
        and ssm_state_indices.shape == (tokens,)
        and accepted.shape == actual_seq_lengths.shape == (len(accepted),),
        "the shapes must agree on T, B, Nk, Nv, Dk and Dv",
    )
    rules.require(heads % key_heads == 0 and heads <= _MAX_HEADS, "Nk must divide Nv <= 256")
    rules.require(max(key_size, value_size) <= _MAX_HEAD_SIZE, "Dk and Dv must be at most 512")
    rules.require(0 < tokens <= len(state), "T must be from 1 to the number of blocks")
    rules.require(state[0, 0].is_contiguous(), "`state` may have gaps on axes 0 and 1 only")


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    g: Tensor,
    num_accepted_tokens: Tensor | None = None,
) -> Tensor:
    rules, lengths, blocks = _RULES, actual_seq_lengths.tolist(), ssm_state_indices.tolist()
    accepted = [1] * len(lengths) if num_accepted_tokens is None else num_accepted_tokens.tolist()
    rules.require(sum(lengths) == len(query), f"the lengths {lengths} must add up to T")
    rules.require(all(0 <= block < len(state) for block in blocks), "a block is out of range")
    # NaN goes through, as a rejected request may hold it. Rounding may reach each bound.
    rules.require(
        not any(x.any() for x in (query.abs() > 1, key.abs() > 1, g > 0, beta < 0, beta > 1)),
        "`query` and `key` must be in [-1, 1], `g` below 0 and `beta` in (0, 1)",
    )
    repeats = value.size(1) // key.size(1)
    q, k = (x.float().repeat_interleave(repeats, 1) for x in (query, key))
    output, start = torch.empty(value.shape, dtype=torch.float32), 0
    for length, count in zip(lengths, accepted, strict=True):
        rules.require(1 <= length <= _MAX_TOKENS, f"a length must be from 1 to 8, not {length}")
        rules.require(1 <= count <= length, f"{count} of {length} tokens cannot be accepted")
        held = state[blocks[start + count - 1]].float()  # [Nv, Dv, Dk]
        for t in range(start, start + length):
            held = held * g[t].exp()[:, None, None]
            error = value[t].float() - (held * k[t, :, None]).sum(2)
            held = held + (beta[t, :, None] * error)[..., None] * k[t, :, None]
            output[t] = scale * (held * q[t, :, None]).sum(2)
            state[blocks[t]] = held
        start += length
    return output
