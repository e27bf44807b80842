"""Split-KV attention over vLLM's paged cache, for a uniform decode batch of chains or trees.

The first kernel cuts all requests' keys into splits of about equal length, so one long request
among short ones still fills the GPU. The second merges each request's splits in a fixed order.
Both derive the splits from `seq_lens` on the device, so neither grid depends on the lengths.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.cuda.rounding import GROUP, Rounded, store_rounded

MAX_QUERY_LEN = 64  # the bits of an ancestor mask
# Stands in for minus infinity, whose difference with itself is NaN.
_NO_SCORE = tl.constexpr(-1e30)


class Tile(NamedTuple):
    queries: int  # pairs of a token and a query head, in one program
    keys: int  # of one step of its loop
    min_steps: int  # of a split: a shorter one costs more to merge than it saves
    resident: int  # programs for each multiprocessor
    stages: int


def choose_tile(queries: int, groups: int, head_size: int, gpu: hardware.Gpu) -> Tile:
    """For `groups` pairs of a request and a KV head, with `queries` each. Chosen on an H200."""
    block = min(max(triton.next_power_of_2(queries), 16), 64)
    if 4 * groups * triton.cdiv(queries, block) <= gpu.multiprocessors:
        tile = Tile(block, keys=128, min_steps=1, resident=1, stages=5)
    elif block < 64:
        tile = Tile(block, keys=128, min_steps=1, resident=64 // block, stages=3)
    else:
        tile = Tile(block, keys=64, min_steps=2, resident=2, stages=5)
    # Five stages hold two steps' keys and values, and the queries and scores need room too.
    while 8 * tile.keys * triton.next_power_of_2(head_size) > 0.6 * gpu.shared_bytes:
        tile = tile._replace(keys=tile.keys // 2)
    return tile


@triton.jit
def _depth(bits):
    """How many bits are set, less the token's own."""
    bits -= (bits >> 1) & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    bits = (bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((bits * 0x0101010101010101) >> 56).to(tl.int32) - 1


@triton.jit
def _first_key(seq_len, tree_len, WINDOW: tl.constexpr):
    """The first key that any of a request's query tokens can see."""
    return tl.maximum(seq_len - tree_len + 1 - WINDOW, 0) if WINDOW else seq_len * 0


@triton.jit
def _count_splits(seq_lens, tree_len, budget, min_steps, WINDOW: tl.constexpr, KEYS: tl.constexpr):
    """Each request's splits. Their sum is below `budget` plus the number of requests."""
    steps = tl.cdiv(seq_lens - _first_key(seq_lens, tree_len, WINDOW), KEYS)
    return tl.cdiv(steps, tl.maximum(tl.cdiv(tl.sum(steps), budget), min_steps))


@triton.jit(
    do_not_specialize=[
        "rows",
        "query_len",
        "tree_len",
        "budget",
        "min_steps",
        "table_stride",
        "ancestors_stride",
    ]
)
def _split_kernel(
    parts_ptr,  # [splits, query_len, HEADS, HEAD_SIZE] each split's own attention output
    log_sums_ptr,  # [splits, query_len, HEADS] base 2
    query_ptr,
    cache_ptr,
    table_ptr,
    seq_lens_ptr,
    ancestors_ptr,
    key_scale_ptr,
    value_scale_ptr,
    scale,
    rows,
    query_len,
    tree_len,
    budget,
    min_steps,
    table_stride,
    ancestors_stride,
    query_stride,
    block_stride,
    head_stride,
    slot_stride,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,  # query heads to a KV head
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    kv_head, split = tl.program_id(1), tl.program_id(2)
    every_row = tl.arange(0, ROWS)
    seq_lens = tl.load(seq_lens_ptr + every_row, mask=every_row < rows, other=0)
    counts = _count_splits(seq_lens, tree_len, budget, min_steps, WINDOW, KEYS)
    ends = tl.cumsum(counts, 0)
    row = tl.sum((ends <= split).to(tl.int32))
    if row >= rows:
        if DEPENDENT:  # noqa: SIM102
            # Even a launch with no work must not end before the kernel ahead of it.
            if split == 0:
                gdc_wait()
        return
    seq_len = tl.sum(tl.where(every_row == row, seq_lens, 0))
    count = tl.sum(tl.where(every_row == row, counts, 0))
    index = split - tl.sum(tl.where(every_row < row, counts, 0))
    first = _first_key(seq_len, tree_len, WINDOW)
    steps = tl.cdiv(seq_len - first, KEYS)
    begin = first + index * steps // count * KEYS
    end = tl.minimum(first + (index + 1) * steps // count * KEYS, seq_len)
    context = seq_len - tree_len

    pair = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    token, head = pair // SHARING, kv_head * SHARING + pair % SHARING
    exists = token < query_len
    depth = token
    if ancestors_ptr is not None:
        ancestors_ptr += row * ancestors_stride
        bits = tl.load(ancestors_ptr + tree_len - query_len + token, mask=exists, other=1)
        depth = _depth(bits)
        if WINDOW and WINDOW < 64:
            # A window this short can also hide a token's own ancestors.
            node = tl.arange(0, 64)
            depths = _depth(tl.load(ancestors_ptr + node, mask=node < tree_len, other=1))
            near = depth[:, None] - depths[None, :] < WINDOW
            bits &= tl.sum(near.to(tl.int64) << node[None, :].to(tl.int64), 1)

    table_ptr += row * table_stride
    cache_ptr += kv_head.to(tl.int64) * head_stride
    if key_scale_ptr is not None:
        scale *= tl.load(key_scale_ptr)
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
    dim = tl.arange(0, DIMS)[None, :]
    in_head = dim < HEAD_SIZE
    query_ptr += ((row * query_len + token) * query_stride + head * HEAD_SIZE)[:, None]
    query = tl.load(query_ptr + dim, mask=exists[:, None] & in_head, other=0.0)

    peak = tl.full((QUERIES,), _NO_SCORE, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    output = tl.zeros((QUERIES, DIMS), tl.float32)
    for start in range(begin, end, KEYS):
        key = start + tl.arange(0, KEYS)
        block = tl.load(table_ptr + key // BLOCK_SIZE, mask=key < end, other=0)
        place = block.to(tl.int64) * block_stride + (key % BLOCK_SIZE) * slot_stride
        cached = (key < end)[:, None] & in_head
        keys = tl.load(cache_ptr + place[:, None] + dim, mask=cached, other=0.0)
        values = tl.load(cache_ptr + place[:, None] + HEAD_SIZE + dim, mask=cached, other=0.0)
        keys, values = keys.to(query.dtype), values.to(query.dtype)
        scores = tl.dot(query, tl.trans(keys)) * scale

        offset = (key - context)[None, :]  # negative for the keys before the query tokens
        if ancestors_ptr is None:
            visible = offset <= token[:, None]
            if WINDOW:
                visible &= depth[:, None] - offset < WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        else:
            if start + KEYS > context:
                bit = (bits[:, None] >> (offset & 63).to(tl.int64)) & 1
                visible = (offset < 0) | ((offset < tree_len) & (bit != 0))
                scores = tl.where(visible, scores, float("-inf"))
            if WINDOW:
                inside = (offset >= 0) | (depth[:, None] - offset < WINDOW)
                scores = tl.where(inside, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(weights.to(values.dtype), values, output * decay[:, None])
        peak = new_peak

    total = tl.maximum(total, 1.0)  # It is less only where no key was visible.
    cell = (split * query_len + token) * HEADS + head
    tl.store(log_sums_ptr + cell, peak + tl.log2(total), mask=exists)
    if value_scale_ptr is not None:
        total /= tl.load(value_scale_ptr)
    output *= (1.0 / total)[:, None]
    tl.store(parts_ptr + cell[:, None] * HEAD_SIZE + dim, output, mask=exists[:, None] & in_head)


@triton.jit(do_not_specialize=["rows", "query_len", "tree_len", "budget", "min_steps"])
def _merge_kernel(
    out_ptr,
    rounded_ptr,
    rounded_scales_ptr,
    gates_ptr,
    parts_ptr,
    log_sums_ptr,
    seq_lens_ptr,
    rows,
    query_len,
    tree_len,
    budget,
    min_steps,
    out_stride,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DIMS: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    if DEPENDENT:
        gdc_launch_dependents()
    head, token, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    every_row = tl.arange(0, ROWS)
    seq_lens = tl.load(seq_lens_ptr + every_row, mask=every_row < rows, other=0)
    counts = _count_splits(seq_lens, tree_len, budget, min_steps, WINDOW, KEYS)
    begin = tl.sum(tl.where(every_row < row, counts, 0))
    end = tl.sum(tl.where(every_row <= row, counts, 0))
    if DEPENDENT:
        gdc_wait()

    dim, own = tl.arange(0, DIMS), (row * query_len + token) * HEADS + head
    if gates_ptr is not None:
        gates = tl.load(gates_ptr + own * HEAD_SIZE + dim, mask=dim < HEAD_SIZE, other=0.0)
    peak = tl.full((), _NO_SCORE, tl.float32)
    total = tl.zeros((), tl.float32)
    output = tl.zeros((DIMS,), tl.float32)
    for start in range(begin, end, SPLITS):
        split = start + tl.arange(0, SPLITS)
        cell = (split * query_len + token) * HEADS + head
        log_sums = tl.load(log_sums_ptr + cell, mask=split < end, other=float("-inf"))
        written = (split < end)[:, None] & (dim < HEAD_SIZE)[None, :]
        parts = tl.load(parts_ptr + cell[:, None] * HEAD_SIZE + dim, mask=written, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_sums))
        weights, decay = tl.exp2(log_sums - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights)
        output = output * decay + tl.sum(parts * weights[:, None], 0)
        peak = new_peak
    output /= tl.maximum(total, 1.0)
    if gates_ptr is not None:
        output *= gates
    out_ptr += (row * query_len + token) * out_stride + head * HEAD_SIZE
    tl.store(out_ptr + dim, output, mask=dim < HEAD_SIZE)
    if rounded_ptr is not None:
        groups = tl.reshape(output, (DIMS // GROUP, GROUP))
        store_rounded(groups, own, rounded_ptr, rounded_scales_ptr, None, HEAD_SIZE, True)


def decode_attention(
    query: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_len: int,
    scale: float,
    *,
    window: int | None = None,
    ancestors: torch.Tensor | None = None,
    cache_scales: tuple[torch.Tensor, torch.Tensor] | None = None,
    gates: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    rounded: Rounded | None = None,
    dependent: bool = False,
) -> torch.Tensor:
    """Attention for `rows` requests, whose last `query_len` cached keys are their own queries.

    Args:
        query: [rows * query_len, heads, head_size], 16-bit. Only its first stride is free.
        kv_cache: [blocks, kv_heads, block_size, 2 * head_size], a layer's cache as vLLM
            holds it, with heads or slots outermost in a block. It is of the query's type or FP8.
        block_table: [at least rows, blocks of a request].
        seq_lens: [at least rows], the query tokens included. A row of length 0 gives zeros.
        query_len: from 1 to 64.
        scale: of the scores.
        window: how many positions a token sees, its own included.
        ancestors: int64 [rows * query_len]. Bit j is set if the token sees its request's j-th
            query token, itself included, and the number of set bits gives its position.
            Without it, the mask is causal. As [rows, nodes] it covers the last `nodes` keys, of
            which the query tokens are the last.
        cache_scales: of the keys and of the values, if the cache is FP8.
        gates: shaped like `query`. They multiply the result.
        out: shaped like `query`. Only its first stride is free.
        rounded: gets the result in FP8 too, by groups. A head must be whole groups.
        dependent: start while the kernel ahead still runs. That kernel may write the query,
            the gates and the cache, but no other input.
    """
    tokens, heads, head_size = query.shape
    _, kv_heads, block_size, _ = kv_cache.shape
    rows, group, gpu = tokens // query_len, heads // kv_heads, hardware.describe(query.device)
    assert query_len <= MAX_QUERY_LEN and (cache_scales or kv_cache.dtype == query.dtype)
    tile = choose_tile(query_len * group, rows * kv_heads, head_size, gpu)
    query_tiles = triton.cdiv(query_len * group, tile.queries)
    one_wave = tile.resident * gpu.multiprocessors // (query_tiles * kv_heads)
    budget = max(one_wave - rows + 1, rows)
    splits = budget + rows - 1

    out = query.new_empty(query.shape) if out is None else out
    parts = query.new_empty(splits, query_len, heads, head_size, dtype=torch.float32)
    log_sums = query.new_empty(splits, query_len, heads, dtype=torch.float32)
    if ancestors is not None and ancestors.dim() == 1:
        ancestors = ancestors[:tokens].view(rows, query_len)
    tree_len = query_len if ancestors is None else ancestors.shape[1]
    key_scale, value_scale = cache_scales or (None, None)
    sizes = rows, query_len, tree_len, budget, tile.min_steps
    shared = {
        "HEADS": heads,
        "HEAD_SIZE": head_size,
        "WINDOW": window or 0,
        "ROWS": max(triton.next_power_of_2(rows), 64),
        "KEYS": tile.keys,
        "DIMS": max(triton.next_power_of_2(head_size), 16),
        "DEPENDENT": dependent,
        "launch_pdl": dependent,
    }
    launch(
        _split_kernel,
        (query_tiles, kv_heads, splits),
        parts,
        log_sums,
        query,
        kv_cache,
        block_table,
        seq_lens,
        ancestors,
        key_scale,
        value_scale,
        scale * math.log2(math.e),
        *sizes,
        block_table.stride(0),
        0 if ancestors is None else ancestors.stride(0),
        query.stride(0),
        *kv_cache.stride()[:3],
        SHARING=group,
        BLOCK_SIZE=block_size,
        QUERIES=tile.queries,
        num_stages=tile.stages,
        **shared,
    )
    launch(
        _merge_kernel,
        (heads, query_len, rows),
        out,
        rounded and rounded.values,
        rounded and rounded.scales,
        gates,
        parts,
        log_sums,
        seq_lens,
        *sizes,
        out.stride(0),
        SPLITS=16,
        num_warps=1,
        **shared,
    )
    return out
