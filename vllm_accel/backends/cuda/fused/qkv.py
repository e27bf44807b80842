"""The QKV matmul, with the QK norm, the rotary embedding and the write to the KV cache."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.fused.matmul import (
    Normed,
    launch_matmul,
    load_squares,
    multiply,
    row_scales,
    split_matmul,
)
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.fused_pass import DenseLayer, LayerCache

_HEADS_AT_ONCE = tl.constexpr(4)


@triton.jit
def _load_rotation(rotations_ptr, position, last_position, dim, HEAD_SIZE: tl.constexpr):
    # Only padding, and drafts past the longest sequence, can stand beyond the table.
    rotations_ptr += tl.minimum(position, last_position) * HEAD_SIZE + dim
    return tl.load(rotations_ptr), tl.load(rotations_ptr + HEAD_SIZE // 2)


@triton.jit
def _rotate_and_store(
    low,  # dimension `dim` of `head`, which counts query heads, then key heads, then value heads
    high,  # dimension `dim` + HEAD_SIZE / 2
    cos,
    sin,
    token,
    head,
    dim,
    slot,
    exists,
    query_ptr,
    cache_ptr,
    block_stride,
    head_stride,
    slot_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    is_value = head >= HEADS + KV_HEADS
    cos = tl.where(is_value, 1.0, cos.to(tl.float32))
    sin = tl.where(is_value, 0.0, sin.to(tl.float32))
    cache_ptr += slot // BLOCK_SIZE * block_stride + slot % BLOCK_SIZE * slot_stride
    cache_ptr += ((head - HEADS) % KV_HEADS).to(tl.int64) * head_stride
    cache_ptr += tl.where(is_value, HEAD_SIZE, 0)
    place = tl.where(head < HEADS, query_ptr + (token * HEADS + head) * HEAD_SIZE, cache_ptr) + dim
    exists &= (head < HEADS) | (slot >= 0)
    tl.store(place, low * cos - high * sin, mask=exists)
    tl.store(place + HEAD_SIZE // 2, high * cos + low * sin, mask=exists)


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
    squares_ptr,
    parts,
    eps,
    x_ptr,
    weight_ptr,
    bias_ptr,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    LANES: tl.constexpr,
    DEPENDENT: tl.constexpr,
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
    head, dim = pair // HALF, pair % HALF
    slot = tl.load(slots_ptr + token, mask=token < tokens, other=-1)
    position = tl.load(positions_ptr + token, mask=token < tokens, other=0)
    cos, sin = _load_rotation(rotations_ptr, position, last_position, dim, HEAD_SIZE)
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()  # Attention can plan its splits meanwhile.
    squares = load_squares(squares_ptr, parts, TOKENS)
    y = multiply(x_ptr, weight_ptr, rows, tokens, INPUTS, TOKENS, STEP, LANES, 1, DEPENDENT)
    y *= row_scales(squares, squares_ptr, parts, eps, INPUTS)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + rows).to(tl.float32)
    low, high = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
    exists = (token < tokens) & (pair < OUTPUTS // 2)
    _rotate_and_store(
        low, high, cos, sin, token, head, dim, slot, exists,
        query_ptr, cache_ptr, block_stride, head_stride, slot_stride,
        HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["last_position"])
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
    splits_ptr,  # [SPLITS, tokens, every head, HEAD_SIZE]
    query_norm_ptr,
    key_norm_ptr,
    eps,
    SPLITS: tl.constexpr,
    DIMS: tl.constexpr,
    DEPENDENT: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    HALF: tl.constexpr = HEAD_SIZE // 2
    EVERY_HEAD: tl.constexpr = HEADS + 2 * KV_HEADS
    if DEPENDENT:
        gdc_launch_dependents()
    head = tl.program_id(0) * _HEADS_AT_ONCE + tl.arange(0, _HEADS_AT_ONCE)[:, None]
    token, dim = tl.program_id(1), tl.arange(0, DIMS)[None, :]
    exists = (head < EVERY_HEAD) & (dim < HALF)
    slot, position = tl.load(slots_ptr + token), tl.load(positions_ptr + token)
    cos, sin = _load_rotation(rotations_ptr, position, last_position, dim % HALF, HEAD_SIZE)
    if query_norm_ptr is not None:
        norm_ptr = tl.where(head < HEADS, query_norm_ptr, key_norm_ptr) + dim % HALF
        low_norm, high_norm = tl.load(norm_ptr), tl.load(norm_ptr + HALF)
    if DEPENDENT:
        gdc_wait()
    low, high = tl.zeros(exists.shape, tl.float32), tl.zeros(exists.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        cell = ((split * tl.num_programs(1) + token) * EVERY_HEAD + head) * HEAD_SIZE + dim
        low += tl.load(splits_ptr + cell, mask=exists, other=0.0)
        high += tl.load(splits_ptr + cell + HALF, mask=exists, other=0.0)
    if query_norm_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / HEAD_SIZE + eps)[:, None]
        low = tl.where(head < HEADS + KV_HEADS, low * scale * low_norm.to(tl.float32), low)
        high = tl.where(head < HEADS + KV_HEADS, high * scale * high_norm.to(tl.float32), high)
    _rotate_and_store(
        low, high, cos, sin, token, head, dim, slot, exists,
        query_ptr, cache_ptr, block_stride, head_stride, slot_stride,
        HEADS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE,
    )  # fmt: skip


def project_qkv(
    x: Normed,
    layer: DenseLayer,
    cache: LayerCache,
    positions: torch.Tensor,
    rotations: torch.Tensor,
    tile: Tile,
) -> torch.Tensor:
    """Cache the keys and values, and return the queries [tokens, heads, head_size]."""
    tokens, head_size = len(x.values), rotations.shape[1]
    _, kv_heads, block_size, _ = cache.kv_cache.shape
    every_head = len(layer.qkv.weight) // head_size
    heads = every_head - 2 * kv_heads
    query = x.values.new_empty(tokens, heads, head_size)
    places = query, cache.kv_cache, *cache.kv_cache.stride()[:3], cache.slot_mapping
    shared = *places, positions, rotations, len(rotations) - 1
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "HEAD_SIZE": head_size, "BLOCK_SIZE": block_size}
    if tile.splits == 1 and layer.qk_norms is None:
        launch_matmul(
            _qkv_kernel, *shared, *x.arguments(), x=x.values, linear=layer.qkv, tile=tile, **sizes
        )
        return query
    # A QK norm needs a whole head, and tiles that wide would be too few to fill the GPU.
    dependent = hardware.describe(query.device).dependent_launch
    launch(
        _heads_kernel,
        (triton.cdiv(every_head, _HEADS_AT_ONCE.value), tokens),
        *shared,
        split_matmul(x, layer.qkv, tile),
        *(layer.qk_norms or (None, None)),
        x.eps,
        SPLITS=tile.splits,
        DIMS=triton.next_power_of_2(head_size // 2),
        DEPENDENT=dependent,
        num_warps=2,
        launch_pdl=dependent,
        **sizes,
    )
    return query
