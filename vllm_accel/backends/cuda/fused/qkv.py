"""The QKV matmul, with the QK norm, the rotary embedding and the write to the KV cache."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.matmul import (
    Activations,
    launch_matmul,
    project,
    split_matmul,
)
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.cuda.rounding import to_fp8
from vllm_accel.backends.fused_pass import Attention, LayerCache


@triton.jit
def _load_rotation(rotations_ptr, position, last_position, pair, ROTATED: tl.constexpr):
    # Only padding, and drafts past the longest sequence, can stand beyond the table.
    rotations_ptr += tl.minimum(position, last_position) * ROTATED + pair
    cos, sin = tl.load(rotations_ptr), tl.load(rotations_ptr + ROTATED // 2)
    return cos.to(tl.float32), sin.to(tl.float32)


@triton.jit
def _cached_head(cache_ptr, slot, head, block_stride, head_stride, slot_stride, BLOCK_SIZE):
    cache_ptr += slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * slot_stride
    return cache_ptr + head.to(tl.int64) * head_stride


@triton.jit(do_not_specialize=["last_position", "tokens", "parts"])
def _qkv_kernel(
    query_ptr,
    cache_ptr,
    block_stride,
    head_stride,
    slot_stride,
    slots_ptr,
    positions_ptr,
    rotations_ptr,
    last_position,
    x_ptr,
    x_scales_ptr,
    squares_ptr,
    parts,
    eps,
    weight_ptr,
    scales_ptr,
    bias_ptr,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    ROWS_PER_SCALE: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
    EARLY: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    HALF: tl.constexpr = HEAD_SIZE // 2
    # The two rows that rotate together are neighbours in the tile.
    first, turn = tl.program_id(0) * (ROWS // 2), tl.arange(0, ROWS)
    pairs = tl.minimum(first + turn // 2, OUTPUTS // 2 - 1)
    rows = pairs // HALF * HEAD_SIZE + pairs % HALF + turn % 2 * HALF
    token, pair = tl.arange(0, TOKENS)[:, None], first + tl.arange(0, ROWS // 2)[None, :]
    head, dim = pair // HALF, pair % HALF  # Query heads come first, then keys, then values.
    slot = tl.load(slots_ptr + token, mask=token < tokens, other=-1)
    position = tl.load(positions_ptr + token, mask=token < tokens, other=0)
    cos, sin = _load_rotation(rotations_ptr, position, last_position, dim, HEAD_SIZE)
    y = project(
        rows, x_ptr, x_scales_ptr, squares_ptr, parts, eps, weight_ptr, scales_ptr, bias_ptr,
        tokens, INPUTS, TOKENS, STEP, STAGES, LANES, 1, ROWS_PER_SCALE, GROUPED,
        DEPENDENT, EARLY,
    )  # fmt: skip
    low, high = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
    is_value = head >= HEADS + KV_HEADS
    cos, sin = tl.where(is_value, 1.0, cos), tl.where(is_value, 0.0, sin)
    kv_head = (head - HEADS) % KV_HEADS
    cached = _cached_head(
        cache_ptr, slot, kv_head, block_stride, head_stride, slot_stride, BLOCK_SIZE
    )
    cached += tl.where(is_value, HEAD_SIZE, 0)
    place = tl.where(head < HEADS, query_ptr + (token * HEADS + head) * HEAD_SIZE, cached) + dim
    exists = (token < tokens) & (pair < OUTPUTS // 2) & ((head < HEADS) | (slot >= 0))
    tl.store(place, low * cos - high * sin, mask=exists)
    tl.store(place + HALF, high * cos + low * sin, mask=exists)


@triton.jit(do_not_specialize=["last_position", "axis_stride"])
def _heads_kernel(
    query_ptr,
    cache_ptr,
    block_stride,
    head_stride,
    slot_stride,
    slots_ptr,
    positions_ptr,
    rotations_ptr,
    last_position,
    axes_ptr,
    axis_stride,
    splits_ptr,  # [SPLITS, tokens, OUTPUTS]
    gates_ptr,
    query_norm_ptr,
    key_norm_ptr,
    eps,
    norm_offset,
    key_scale_ptr,
    value_scale_ptr,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DIMS: tl.constexpr,
    ROTATED: tl.constexpr,
    DEPENDENT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    """A program takes one token's query head, its gate, a key head or a value head."""
    HALF: tl.constexpr = ROTATED // 2
    QUERY_ROWS: tl.constexpr = OUTPUTS // HEAD_SIZE - 2 * KV_HEADS
    if DEPENDENT:
        gdc_launch_dependents()
    head, token, dim = tl.program_id(0), tl.program_id(1), tl.arange(0, DIMS)
    inside, is_value = dim < HEAD_SIZE, head >= QUERY_ROWS + KV_HEADS
    is_gate = (head < QUERY_ROWS) & (head % (QUERY_ROWS // HEADS) == 1)
    partner = tl.where(dim < ROTATED, (dim + HALF) % ROTATED, dim)
    slot = tl.load(slots_ptr + token)
    if axes_ptr is None:
        position = tl.load(positions_ptr + token)
    else:
        position = tl.load(positions_ptr + tl.load(axes_ptr + dim % HALF) * axis_stride + token)
    cos, sin = _load_rotation(rotations_ptr, position, last_position, dim % HALF, ROTATED)
    cos = tl.where(dim < ROTATED, cos, 1.0)
    sin = tl.where(dim < HALF, -sin, tl.where(dim < ROTATED, sin, 0.0))
    if query_norm_ptr is not None:
        norm_ptr = tl.where(head < QUERY_ROWS, query_norm_ptr, key_norm_ptr)
        cos *= tl.load(norm_ptr + dim, mask=inside, other=0.0).to(tl.float32) + norm_offset
        sin *= tl.load(norm_ptr + partner, mask=inside, other=0.0).to(tl.float32) + norm_offset
    if key_scale_ptr is not None:
        cache_scale = tl.load(tl.where(is_value, value_scale_ptr, key_scale_ptr))
    if DEPENDENT:
        gdc_wait()
    own, other = tl.zeros((DIMS,), tl.float32), tl.zeros((DIMS,), tl.float32)
    for split in tl.static_range(SPLITS):
        row = (split * tl.num_programs(1) + token) * OUTPUTS + head * HEAD_SIZE
        own += tl.load(splits_ptr + row + dim, mask=inside, other=0.0)
        other += tl.load(splits_ptr + row + partner, mask=inside, other=0.0)
    y = own * cos + other * sin
    if query_norm_ptr is not None:
        y *= tl.rsqrt(tl.sum(own * own) / HEAD_SIZE + eps)
    if head < QUERY_ROWS:
        cell = (token * HEADS + head // (QUERY_ROWS // HEADS)) * HEAD_SIZE + dim
        tl.store(query_ptr + cell, y, mask=inside & ~is_gate)
        if gates_ptr is not None:
            tl.store(gates_ptr + cell, tl.sigmoid(own), mask=inside & is_gate)
    elif slot >= 0:
        kv_head = (head - QUERY_ROWS) % KV_HEADS
        cached = _cached_head(
            cache_ptr, slot, kv_head, block_stride, head_stride, slot_stride, BLOCK_SIZE
        )
        kept = tl.where(is_value, own, y)
        if key_scale_ptr is not None:
            kept = to_fp8(kept, cache_scale)
        tl.store(cached + tl.where(is_value, HEAD_SIZE, 0) + dim, kept, mask=inside)


def project_qkv(
    x: Activations, block: Attention, cache: LayerCache, positions: torch.Tensor, tile: Tile
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Cache the keys and values. Returns the queries and any gates, [tokens, heads, head_size]."""
    tokens, head_size, rotary = len(x.values), block.head_size, block.rotary
    _, kv_heads, block_size, _ = cache.kv_cache.shape
    heads = block.output.weight.shape[1] // head_size
    query = x.values.new_empty(tokens, heads, head_size)
    shared = {
        "query_ptr": query,
        "cache_ptr": cache.kv_cache,
        "block_stride": cache.kv_cache.stride(0),
        "head_stride": cache.kv_cache.stride(1),
        "slot_stride": cache.kv_cache.stride(2),
        "slots_ptr": cache.slot_mapping,
        "positions_ptr": positions,
        "rotations_ptr": rotary.table,
        "last_position": len(rotary.table) - 1,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "HEAD_SIZE": head_size,
        "BLOCK_SIZE": block_size,
    }
    plain_rotary = rotary.axes is None and rotary.table.shape[1] == head_size
    # A QK norm needs a whole head, and tiles that wide would be too few to fill the GPU.
    plain_heads = not (block.qk_norms or block.gated or block.cache_scales)
    if tile.splits == 1 and plain_rotary and plain_heads:
        # Attention can plan its splits meanwhile.
        launch_matmul(
            _qkv_kernel, x, block.qkv, tile._replace(early=True), **shared, **x.norm_arguments()
        )
        return query, None
    gates = torch.empty_like(query, dtype=torch.float32) if block.gated else None
    query_norm, key_norm = block.qk_norms or (None, None)
    key_scale, value_scale = block.cache_scales or (None, None)
    dependent = hardware.describe(query.device).dependent_launch
    launch(
        _heads_kernel,
        (len(block.qkv.weight) // head_size, tokens),
        **shared,
        axes_ptr=rotary.axes,
        axis_stride=positions.stride(0) if positions.dim() == 2 else 0,
        splits_ptr=split_matmul(x, block.qkv, tile),
        gates_ptr=gates,
        query_norm_ptr=query_norm and query_norm.weight,
        key_norm_ptr=key_norm and key_norm.weight,
        eps=query_norm.eps if query_norm else 0.0,
        norm_offset=query_norm.offset if query_norm else 0.0,
        key_scale_ptr=key_scale,
        value_scale_ptr=value_scale,
        SPLITS=tile.splits,
        OUTPUTS=len(block.qkv.weight),
        DIMS=triton.next_power_of_2(head_size),
        ROTATED=rotary.table.shape[1],
        DEPENDENT=dependent,
        num_warps=1,
        launch_pdl=dependent,
    )
    return query, gates
