"""How a matmul is cut into programs.

The sizes were chosen on an H200, by timing whole layers of Llama's 8B, 1B and 135M shapes, and of
Qwen3-30B-A3B and Qwen3.5-35B-A3B, with benchmarks/fused_layer.py.
"""

from typing import NamedTuple

import triton

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.fused_pass import FP8_GROUP, Linear

MAX_TOKENS = 128
_MAX_SPLITS = 8
_MOST_TOKENS_OF_AN_EXPERT = 16  # in one tile
_USUAL_TOP_K = 8


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the weight, in one program
    step: int  # inputs in one step of its loop
    stages: int
    warps: int = 4
    lanes: int = 1  # parts of a step that are summed apart, each by a warp
    splits: int = 1  # programs that share the inputs
    early: bool = False  # whether the next kernel may start before this one's loop, or after


def choose_tile(tokens: int, linear: Linear, gpu: hardware.Gpu, may_split: bool = True) -> Tile:
    block, (outputs, inputs) = max(triton.next_power_of_2(tokens), 8), linear.weight.shape[-2:]
    if linear.weight.dim() == 3:
        tile = _for_experts(tokens, linear, gpu)
    elif linear.fp8:
        tile = _for_fp8(block, outputs, inputs, gpu, may_split)
    else:
        tile = _for_16_bits(block, outputs, inputs, gpu, may_split)
    step_bytes = linear.weight.element_size() * (tile.tokens + tile.rows)
    # FP8's scales, and the result's way out, need room too.
    room = gpu.shared_bytes - 8192 if linear.fp8 else gpu.shared_bytes
    while step_bytes * tile.step * tile.stages >= room:
        if tile.stages > 4 or (linear.fp8 and tile.step == FP8_GROUP):
            tile = tile._replace(stages=tile.stages - 1)
        else:
            tile = tile._replace(step=tile.step // 2)
    return tile


def _for_experts(tokens: int, linear: Linear, gpu: hardware.Gpu) -> Tile:
    (_, outputs, inputs), item_bytes = linear.weight.shape, linear.weight.element_size()
    width = 8 if tokens <= 8 else _MOST_TOKENS_OF_AN_EXPERT
    if outputs > 2 * inputs:
        if tokens <= 2 and linear.fp8 and inputs == 4 * FP8_GROUP:
            # The programs load all their weights while they wait.
            return Tile(width, 64, inputs, 1, lanes=4, early=True)
        # Short rows need more of them, to keep as many bytes on their way. But few tokens choose
        # few experts, whose programs would then be too few.
        return Tile(width, 64 if tokens <= 2 else 128, 128 // item_bytes, 3, early=True)
    # A multiprocessor holds four of the usual programs, or six with two stages. A second round
    # of only a few programs would take nearly as long as the first.
    share = tokens * _USUAL_TOP_K * triton.cdiv(outputs, 64) / gpu.multiprocessors
    step_bytes = 512 if share <= 1 else 256
    return Tile(width, 64, step_bytes // item_bytes, 2 if 4 < share <= 6 else 3, early=True)


def _for_fp8(tokens: int, outputs: int, inputs: int, gpu: hardware.Gpu, may_split: bool) -> Tile:
    """Hopper multiplies FP8 only in tiles of 64 rows, so splits fill the GPU."""
    row_tiles, splits = triton.cdiv(outputs, 64), triton.cdiv(inputs, 1024)
    if may_split and tokens == 8 and row_tiles * splits <= 2 * gpu.multiprocessors:
        # All programs fit at once, with all their weights, which they load while they wait.
        return Tile(tokens, 64, 1024, 1, warps=8, lanes=8, splits=splits, early=True)
    splits = 1
    while may_split and splits < _MAX_SPLITS and row_tiles * splits < 0.7 * gpu.multiprocessors:
        splits *= 2
    share = row_tiles * splits / gpu.multiprocessors
    # A kernel that starts beside a long one crowds onto the few multiprocessors with room.
    early = outputs * inputs <= 2**25
    if share <= 1:  # A program has a multiprocessor to itself, so it keeps more bytes on their way.
        stages = min(max(triton.cdiv(inputs, 256 * splits), 2), 6)
        return Tile(tokens, 64, 256, stages, splits=splits, early=early)
    if tokens <= 32 and splits == 1 and share <= 1.5:
        # Programs this large cannot crowd, and there is a multiprocessor for each.
        return Tile(tokens, 128, 256, 5 if tokens == 8 else 4, warps=8, early=early)
    if share > 2:  # With few stages, all programs fit at once.
        return Tile(tokens, 64, 128, 4 if tokens <= 16 else 3, early=early)
    return Tile(tokens, 64, 128, 8 if tokens <= 32 else 6, splits=splits, early=early)


def _for_16_bits(block: int, outputs: int, inputs: int, gpu: hardware.Gpu, may_split: bool) -> Tile:
    share = outputs / gpu.multiprocessors
    if share > 64:
        tile = _for_many_outputs(block, share)
    elif share > 32:
        tile = Tile(block, 64, 128, 6)
    else:
        tile = _for_few_outputs(block, 16 if share <= 16 else 32, inputs)
        # Every program reads all tokens. With many of them, fewer and wider tiles read less,
        # and splits fill the GPU. The one exception suits Hopper's own matrix instruction.
        wider_pays = block >= 32 and (block, tile.rows) != (64, 32)
        if may_split and wider_pays and inputs >= 128 * tile.rows:
            splits = min(gpu.multiprocessors // triton.cdiv(outputs, 64), _MAX_SPLITS)
            tile = Tile(block, 64, 128 if block < 128 else 64, 6, splits=max(splits, 1))
    return tile


def _for_many_outputs(tokens: int, share: float) -> Tile:
    """`share` is the rows for each multiprocessor."""
    most = share > 160
    if tokens <= 16:
        return Tile(tokens, 128, 128, 3) if most else Tile(tokens, 64, 128, 6)
    if tokens == 32:
        return Tile(tokens, 64, 128, 4)
    if tokens == 64:
        return Tile(tokens, 128, 64, 4) if most else Tile(tokens, 128, 128, 4, warps=8)
    return Tile(tokens, 256 if most else 128, 64, 4, warps=8)


def _for_few_outputs(tokens: int, rows: int, inputs: int) -> Tile:
    """A multiprocessor gets one program at most, which must keep many bytes on their way."""
    long = inputs >= 128 * rows
    if tokens == 8:
        stages = 4 if inputs < 2048 else 6 if rows == 16 else 5
        return Tile(tokens, rows, 512 if long else 256, stages, lanes=4)
    if tokens == 16 and rows == 16:
        return Tile(tokens, rows, 512, 5 if long else 4, lanes=4)
    if tokens == 16 and long:
        return Tile(tokens, rows, 512, 4)
    if rows == 16 and inputs < 1024:
        return Tile(tokens, rows, 64, 10)
    return Tile(tokens, rows, 128, 8 if inputs > 4096 else 6)
