"""npu_lightning_indexer and npu_sparse_flash_attention, for queries in TND over a paged cache.

The rules are those of their pages. What they do with an index is from their A2 kernels.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import HALVES, Rules

_INDEXER = Rules("npu_lightning_indexer")
_ATTENTION = Rules("npu_sparse_flash_attention")
_INDEX, _LATENT, _ROTARY = 128, 512, 64
_CAUSAL = 3
_LARGE_COUNTS = range(3072, 8193, 1024)


def _check_requests(
    rules: Rules,
    layouts: tuple[str, str],
    cache: Tensor,
    query_ends: Tensor | None,
    kv_lengths: Tensor | None,
    table: Tensor | None,
) -> None:
    rules.simulated(layouts == ("TND", "PA_BSND"), "any layouts but TND over PA_BSND")
    if query_ends is None or kv_lengths is None or table is None:
        return rules.require(False, "these layouts need both lengths and `block_table`")
    rules.dtype([torch.int32], query_lengths=query_ends, kv_lengths=kv_lengths, block_table=table)
    rules.require(
        table.dim() == 2 and query_ends.shape == kv_lengths.shape == table.shape[:1],
        "both lengths must be [B], and `block_table` [B, blocks]",
    )
    rules.require(cache.dim() == 4 and cache.size(2) == 1, "`key` must be [blocks, size, 1, D]")
    size = cache.size(1)
    rules.require(size % 16 == 0 and size <= 1024, "a block must be a multiple of 16, up to 1024")


def _requests(
    rules: Rules, cache: Tensor, tokens: int, query_ends: Tensor, kv_lengths: Tensor, table: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each: its tokens, the cache slots of its keys, and how many keys each token sees."""
    edges, size = [0, *query_ends.tolist()], cache.size(1)
    rules.require(edges == sorted(edges), "the query lengths must be a running sum")
    rules.require(edges[-1] == tokens, f"the query lengths must add up to T = {tokens}")
    for (start, end), length, blocks in zip(
        pairwise(edges), kv_lengths.tolist(), table, strict=True
    ):
        rules.simulated(length >= end - start, "a request with more queries than keys")
        rules.require(
            length <= len(blocks) * size, f"`block_table` is too narrow for {length} keys"
        )
        positions = torch.arange(length)
        blocks = blocks[positions // size].long()
        rules.require(((blocks >= 0) & (blocks < len(cache))).all(), "a block is outside the cache")
        seen = torch.arange(length - (end - start), length) + 1
        yield slice(start, end), blocks * size + positions % size, seen


def check_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = _CAUSAL,
    **others: object,
) -> None:
    rules, layouts = _INDEXER, (layout_query, layout_key)
    rules.no_others(others)
    _check_requests(
        rules, layouts, key, actual_seq_lengths_query, actual_seq_lengths_key, block_table
    )
    rules.simulated(sparse_mode == _CAUSAL, "any `sparse_mode` but 3")
    rules.dtype(HALVES, query=query)
    rules.dtype([query.dtype], key=key)
    rules.dtype([query.dtype, torch.float32], weights=weights)
    rules.contiguous(query=query, key=key, weights=weights)
    rules.require(query.dim() == 3 and query.size(1) <= 64, "`query` must have at most 64 heads")
    rules.require(query.size(2) == key.size(3) == _INDEX, "the head size must be 128")
    rules.require(weights.shape == query.shape[:2], "`weights` must be [T, heads]")
    rules.require(
        0 < sparse_count <= 2048 or sparse_count in _LARGE_COUNTS,
        "`sparse_count` must be from 1 to 2048, or a multiple of 1024 up to 8192",
    )


def indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    sparse_count: int = 2048,
    **_: object,
) -> tuple[Tensor, Tensor]:
    indices = torch.full((len(query), 1, sparse_count), -1)
    for tokens, slots, seen in _requests(
        _INDEXER, key, len(query), actual_seq_lengths_query, actual_seq_lengths_key, block_table
    ):
        products = (
            query[tokens].float() @ key.flatten(0, 2)[slots].float().T
        )  # [tokens, heads, keys]
        scores = (weights[tokens, :, None].float() * products.relu()).sum(1).nan_to_num()
        scores.masked_fill_(torch.arange(len(slots)) >= seen[:, None], -torch.inf)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :sparse_count]
        indices[tokens, 0, : best.size(1)] = best.masked_fill(best >= seen[:, None], -1)
    return indices, query.new_empty(0)


def indexer_meta(
    query: Tensor, *_: Tensor, sparse_count: int = 2048, **__: object
) -> tuple[Tensor, Tensor]:
    return query.new_empty(len(query), 1, sparse_count, dtype=torch.int32), query.new_empty(0)


def check_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = _CAUSAL,
    attention_mode: int = 0,
    **others: object,
) -> None:
    rules, layouts = _ATTENTION, (layout_query, layout_kv)
    rules.no_others(others)
    _check_requests(
        rules, layouts, key, actual_seq_lengths_query, actual_seq_lengths_kv, block_table
    )
    rules.simulated(sparse_mode == _CAUSAL, "any `sparse_mode` but 3")
    rules.simulated(sparse_block_size == 1, "a `sparse_block_size` above 1")
    if attention_mode != 2 or query_rope is None or key_rope is None:
        return rules.require(False, "`attention_mode` must be 2, with `query_rope` and `key_rope`")
    others_alike = {"key": key, "value": value, "query_rope": query_rope, "key_rope": key_rope}
    rules.dtype(HALVES, query=query)
    rules.dtype([query.dtype], **others_alike)
    rules.dtype([torch.int32], sparse_indices=sparse_indices)
    rules.contiguous(query=query, sparse_indices=sparse_indices, **others_alike)
    rules.require(query.dim() == 3 and query.size(2) == key.size(3) == _LATENT, "D must be 512")
    heads = query.size(1)
    rules.require(heads <= 128 and heads.bit_count() == 1, "heads must be a power of two, to 128")
    rules.require(value.shape == key.shape, "`value` must have the shape of `key`")
    rules.require(
        query_rope.shape == (*query.shape[:2], _ROTARY)
        and key_rope.shape == (*key.shape[:3], _ROTARY),
        "`query_rope` and `key_rope` must have the shapes of `query` and `key`, but for a D of 64",
    )
    rules.require(
        sparse_indices.shape[:-1] == (len(query), 1) and sparse_indices.numel(),
        "`sparse_indices` must be [T, 1, count]",
    )


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor,
    key_rope: Tensor,
    **_: object,
) -> tuple[Tensor, Tensor, Tensor]:
    rules, output = _ATTENTION, torch.empty(query.shape, dtype=torch.float32)
    for tokens, slots, seen in _requests(
        rules, key, len(query), actual_seq_lengths_query, actual_seq_lengths_kv, block_table
    ):
        indices = sparse_indices[tokens, 0].long()
        invalid = indices < 0
        rules.require(
            torch.equal(invalid, invalid.cummax(1).values), "valid indices must come first"
        )
        # The kernel reads no more entries than the query has keys, and skips a later position.
        read = (
            ~invalid & (torch.arange(indices.size(1)) < seen[:, None]) & (indices < seen[:, None])
        )
        counts = torch.zeros(len(indices), len(slots)).scatter_add_(1, indices * read, read.float())
        keys = torch.cat([part.flatten(0, 2)[slots] for part in (key, key_rope)], 1).float()
        scores = scale_value * torch.cat([query[tokens], query_rope[tokens]], 2).float() @ keys.T
        weights = (scores + counts.log()[:, None]).softmax(2)
        output[tokens] = weights @ value.flatten(0, 2)[slots].float()
    return output, torch.empty(0), torch.empty(0)


def attention_meta(query: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor, Tensor]:
    no_statistics = query.new_empty(0, dtype=torch.float32)
    return query.new_empty(query.shape), no_statistics, no_statistics.clone()
