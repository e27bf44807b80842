"""A paged cache, random draft trees, and attention in plain fp32."""

import random
from typing import Any

import torch
from torch import Tensor

from vllm_accel.selftest.compare import expect


def paged_cache(
    seq_lens: list[int],
    kv_heads: int,
    head_size: int,
    block_size: int,
    dtype: torch.dtype,
    heads_first: bool = False,
) -> tuple[Tensor, Tensor]:
    """A cache and its block table. Every slot that holds no token is NaN, but for block 0."""
    width = -(-max(seq_lens) // block_size) + 1
    blocks = len(seq_lens) * width + 1
    cache = torch.full((blocks, block_size, kv_heads, 2 * head_size), torch.nan, dtype=dtype)
    cache = cache.transpose(1, 2).contiguous() if heads_first else cache.transpose(1, 2)
    cache[0] = 0
    table = (torch.randperm(blocks - 1) + 1).view(-1, width).int()
    for row, length in enumerate(seq_lens):
        slots = slots_of(table[row], torch.arange(length), block_size)
        tokens = torch.randn(length, kv_heads, 2 * head_size).to(dtype)
        cache[slots // block_size, :, slots % block_size] = tokens
    return cache, table


def slots_of(blocks: Tensor, indices: Tensor, block_size: int) -> Tensor:
    return blocks[indices // block_size].long() * block_size + indices % block_size


def random_trees(rows: int, nodes: int, seed: int = 0) -> Tensor:
    """[rows, nodes, nodes]: whether a node sees another."""
    rng = random.Random(seed)
    sees = torch.eye(nodes, dtype=torch.bool).repeat(rows, 1, 1)
    for tree in sees:
        for node in range(1, nodes):
            tree[node] |= tree[rng.randrange(max(0, node - 4), node)]
    return sees


def chains(rows: int, nodes: int) -> Tensor:
    return torch.ones(rows, nodes, nodes, dtype=torch.bool).tril()


def as_bits(sees: Tensor) -> Tensor:
    return (sees.long() << torch.arange(sees.shape[-1])).sum(-1).flatten()


def attention(
    query: Tensor,
    cache: Tensor,
    table: Tensor,
    seq_lens: list[int],
    sees: Tensor,
    scale: float,
    window: int | None = None,
) -> Tensor:
    """`query` is [tokens, heads, head_size]. A row of length 0 gives zeros."""
    nodes, (_, kv_heads, block_size, _) = sees.shape[1], cache.shape
    out = torch.zeros(query.shape)
    for row, length in enumerate(seq_lens):
        if not length:
            continue
        slots, context = slots_of(table[row], torch.arange(length), block_size), length - nodes
        cached = cache[slots // block_size, :, slots % block_size].float()
        keys, values = cached.repeat_interleave(query.shape[1] // kv_heads, 1).chunk(2, -1)
        visible = torch.cat([torch.ones(nodes, context, dtype=torch.bool), sees[row]], 1)
        positions = torch.cat([torch.arange(context), context + sees[row].sum(1) - 1])
        if window:
            visible &= positions[context:, None] - positions < window
        own = slice(row * nodes, (row + 1) * nodes)
        scores = torch.einsum("qhd,khd->hqk", query[own].float(), keys) * scale
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        out[own] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


def assert_near(found: Tensor, expected: Tensor, dtype: torch.dtype, roundings: int = 2) -> None:
    """Each token is within a few roundings of `dtype`, by its own norm."""
    found, expected = found.cpu().float().flatten(1), expected.float().flatten(1)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    worst, limit = errors.max().item(), roundings * torch.finfo(dtype).eps
    expect(worst < limit, f"A token is off by {worst:.3g} of its norm, and {limit:.3g} is allowed.")


def moved(value: Any, device: torch.device) -> Any:
    """Tensors inside named tuples and lists, copied to `device`."""
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, tuple | list):
        items = [moved(item, device) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
