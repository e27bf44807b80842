"""npu_fused_infer_attention_score and its _v2: their three entry points, and their kernel."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from vllm_accel.simulator import runtime
from vllm_accel.simulator.operators.attention_rules import (
    BAND,
    DEFAULT_MASK,
    LEFT_UP_CAUSAL,
    RIGHT_DOWN_CAUSAL,
    RULES,
    TRIANGLE,
    Call,
    parse,
)
from vllm_accel.simulator.tensors import alias, freeze, on_npu


def attend(query: Tensor, key: Tensor, value: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor]:
    call, _, _ = parse(query, key, value, **kwargs)
    lse_shape = (*query.shape[:2], 1) if call.softmax_lse_flag else (0,)
    out = [query.new_empty(call.output_shape), query.new_empty(lse_shape, dtype=torch.float32)]
    return attend_out(query, key, value, out=out, **kwargs)


def attend_out(
    *args: Tensor, out: list[Tensor], workspace: Tensor | None = None, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    call, query_lengths, kv_lengths = parse(*args, **kwargs)
    output, log_sum_exp = out
    RULES.require(
        on_npu(output) and output.shape == call.output_shape and output.dtype == call.query.dtype,
        "the output must have the device and dtype of `query`, and its shape in the layout",
    )
    lse = None
    if call.softmax_lse_flag:
        RULES.dtype([torch.float32], softmax_lse=log_sum_exp)
        lse = alias(log_sum_exp).view(*call.query.shape[:2], 1)
    scratch = None
    if workspace is not None:
        needed = _workspace_bytes(call)
        RULES.require(
            on_npu(workspace) and workspace.nbytes >= needed,
            f"this call needs a device workspace of {needed} bytes, not {workspace.nbytes}: "
            "ask get_max_workspace about the largest batch",
        )
        scratch = alias(workspace).view(-1).view(torch.uint8)[:needed]
    frozen = dataclasses.replace(call, **{name: freeze(v) for name, v in vars(call).items()})
    rows = alias(output).transpose(0, 1) if call.heads_first else alias(output)
    kernel = functools.partial(_kernel, frozen, query_lengths, kv_lengths, rows, lse, scratch)
    runtime.launch("npu_fused_infer_attention_score", kernel, output.get_device())
    return output, log_sum_exp


def get_max_workspace(*args: Tensor, **kwargs: Any) -> Tensor:
    call, _, _ = parse(*args, **kwargs)
    return call.query.new_empty(_workspace_bytes(call), dtype=torch.uint8)


def _workspace_bytes(call: Call) -> int:
    """Like CANN's maximum, this ignores the lengths. CANN's is far larger."""
    return 1024 + 4 * (call.query.numel() // call.head_size)


def _kernel(
    call: Call,
    query_lengths: list[int],
    kv_lengths: list[int],
    output: Tensor,
    lse: Tensor | None,
    scratch: Tensor | None,
) -> None:
    if scratch is not None:
        scratch.fill_(0xFF)  # overwrites whatever else is there, as a real kernel would
    if call.sparse_mode >= LEFT_UP_CAUSAL and call.atten_mask is not None:
        _check_triangle(call.atten_mask)
    query_start = kv_start = 0
    results = []
    for request, (queries, keys) in enumerate(zip(query_lengths, kv_lengths, strict=True)):
        target = _rows(call, output, request, query_start, queries)
        if queries and keys:
            query = _rows(call, call.query, request, query_start, queries)
            key, value = (_cached(call, x, request, kv_start, keys) for x in (call.key, call.value))
            if call.query_rope is not None and call.key_rope is not None:
                query = torch.cat([query, call.query_rope[query_start:][:queries]], -1)
                key = torch.cat([key, _cached(call, call.key_rope, request, kv_start, keys)], -1)
            hidden = _hidden(call, request, queries, keys)
            if lse is not None:
                lse[query_start:][:queries] = _log_sum_exp(query, key, hidden, call.scale)
            results.append((target, _softmax_attention(query, key, value, hidden, call.scale)))
        query_start += queries
        kv_start += keys
    output.zero_()  # only now, since it may share memory with the query
    for target, result in results:
        target.copy_(result)


def _rows(call: Call, tensor: Tensor, request: int, start: int, count: int) -> Tensor:
    """One request's part of a tensor in the call's layout, as [count, heads, head_size]."""
    if call.input_layout == "TND":
        return tensor[start : start + count]
    if call.input_layout == "BNSD":
        return tensor[request, :, :count].transpose(0, 1)
    rows = tensor[request, :count]
    return rows.unflatten(1, (-1, call.head_size)) if call.input_layout == "BSH" else rows


def _cached(call: Call, cache: Tensor, request: int, start: int, count: int) -> Tensor:
    """One request's keys or values, as [count, kv_heads, head_size]."""
    if call.block_table is None:
        return _rows(call, cache, request, start, count)
    blocks = call.block_table[request, : -(-count // call.block_size)]
    RULES.require(
        all(0 <= block < len(call.key) for block in blocks.tolist()),
        f"row {request} of `block_table` names a block outside the cache",
    )
    pages = cache.index_select(0, blocks)
    if pages.dim() == 4:  # [blocks, heads, block_size, head_size]
        pages = pages.transpose(1, 2)
    return pages.reshape(len(blocks) * call.block_size, call.kv_heads, -1)[:count]


def _hidden(call: Call, request: int, queries: int, keys: int) -> Tensor | None:
    """[queries, keys]: true where a query must not see a key."""
    mask, mode = call.atten_mask, call.sparse_mode
    if mask is None:
        return None
    if mode < LEFT_UP_CAUSAL:
        per_request = mask.dim() == 4 or (call.decodes and mask.dim() == 2)
        mask = mask[request] if per_request and len(mask) > 1 else mask
        given = mask.reshape(-1, mask.size(-1))[:queries, :keys].bool()
        if mode != DEFAULT_MASK or call.decodes:
            return given
        return given | _outside_band(queries, keys, 0, call.pre_tokens, call.next_tokens)
    if call.decodes:  # the page says that this branch ignores the mode, and so any window
        return None
    diagonal = keys - queries if mode in (RIGHT_DOWN_CAUSAL, BAND) else 0
    before, after = (call.pre_tokens, call.next_tokens) if mode == BAND else (keys, 0)
    return _outside_band(queries, keys, diagonal, before, after)


def _outside_band(queries: int, keys: int, diagonal: int, before: int, after: int) -> Tensor:
    ahead = torch.arange(keys) - torch.arange(diagonal, diagonal + queries)[:, None]
    return (ahead > after) | (ahead < -before)


@functools.cache
def _triangle_sample() -> tuple[Tensor, Tensor]:
    rows = torch.tensor([0, 1, TRIANGLE // 2 - 1, TRIANGLE - 1])
    return rows, torch.arange(TRIANGLE) > rows[:, None]


def _check_triangle(mask: Tensor) -> None:
    # The device cuts its tiles from this mask. Reading all 4 MB of it would outweigh the attention.
    rows, expected = _triangle_sample()
    RULES.require(
        torch.equal(mask.view(TRIANGLE, TRIANGLE).index_select(0, rows).bool(), expected),
        "in sparse modes 2 to 4 the mask must be set above its diagonal, and nowhere else",
    )


def _log_sum_exp(query: Tensor, key: Tensor, hidden: Tensor | None, scale: float) -> Tensor:
    """[queries, heads, 1]."""
    key = key.repeat_interleave(query.size(1) // key.size(1), 1)
    scores = scale * torch.einsum("qhd,khd->qhk", query.float(), key.float())
    if hidden is not None:
        scores.masked_fill_(hidden[:, None], -torch.inf)
    return scores.logsumexp(-1, keepdim=True)


def _softmax_attention(
    query: Tensor, key: Tensor, value: Tensor, hidden: Tensor | None, scale: float
) -> Tensor:
    """Each of the three is [tokens, heads, head_size]. A query that sees no key gets zeros."""
    query, key, value = (tensor.float().transpose(0, 1)[None] for tensor in (query, key, value))
    result = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, None if hidden is None else ~hidden, scale=scale, enable_gqa=True
    )
    return result[0].transpose(0, 1)
