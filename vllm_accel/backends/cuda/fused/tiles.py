"""How a matmul is cut into programs.

The sizes were chosen on an H200, by timing whole layers of Llama's 8B, 1B and 135M shapes.
"""

from typing import NamedTuple

import triton

from vllm_accel.backends.cuda import hardware

MAX_TOKENS = 128
_MAX_SPLITS = 8


class Tile(NamedTuple):
    tokens: int
    rows: int  # of the weight, in one program
    step: int  # inputs in one step of its loop
    stages: int
    warps: int = 4
    lanes: int = 1  # parts of a step that are summed apart, each by a warp
    splits: int = 1  # programs that share the inputs


def choose_tile(tokens: int, outputs: int, inputs: int, gpu: hardware.Gpu, may_split: bool) -> Tile:
    block, share = max(triton.next_power_of_2(tokens), 8), outputs / gpu.multiprocessors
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
    while 2 * (tile.tokens + tile.rows) * tile.step * tile.stages >= gpu.shared_bytes:
        smaller = {"stages": tile.stages - 1} if tile.stages > 4 else {"step": tile.step // 2}
        tile = tile._replace(**smaller)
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
