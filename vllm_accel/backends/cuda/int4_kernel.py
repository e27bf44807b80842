"""A matmul with 4-bit weights, for few rows.

The weight is the left operand of the tensor cores, so a batch of up to 8 rows wastes little of
them. It is stored in the order in which it is read: for each TILE of outputs and each STEP of
inputs, [TILE, 64] 16-bit words. Nibble j of word i is input 64 * j + i, so unpacking moves
nothing between threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from vllm_accel.backends.cuda import hardware

TILE, STEP = tl.constexpr(64), tl.constexpr(256)
GROUP = 128  # inputs that share a scale: two groups a step
MAX_SPLITS = tl.constexpr(8)


class Launch(NamedTuple):
    outputs: int  # of one program
    warps: int
    resident: int  # programs that a multiprocessor runs at once
    registers: int | None = None  # a cap, where the compiler would take too many for that


# By the rows of one program. Chosen on an H200.
LAUNCHES = {
    8: Launch(128, 4, 3),
    16: Launch(64, 4, 4),
    32: Launch(128, 8, 2, 128),
    64: Launch(128, 8, 1),
}
WIDEST = max(launch.outputs for launch in LAUNCHES.values())


@triton.jit
def _nibble(words, SHIFT: tl.constexpr, HALF: tl.constexpr):
    """One code of each word, two words an instruction.

    Set as the low bits of the float 128 (1024 in fp16), a nibble n reads as 128 + n.
    """
    KIND: tl.constexpr = "f16x2" if HALF else "bf16x2"
    BASE: tl.constexpr = "0x64006400" if HALF else "0x43004300"
    ONE: tl.constexpr = "0x3c003c00" if HALF else "0x3f803f80"
    MINUS_BASE_AND_8: tl.constexpr = "0xe408e408" if HALF else "0xc308c308"
    return tl.inline_asm_elementwise(
        f"""{{ .reg .b32 n, one, offset;
        shr.u32 n, $1, {SHIFT};
        lop3.b32 n, n, 0x000f000f, {BASE}, 0xea;
        mov.b32 one, {ONE};
        mov.b32 offset, {MINUS_BASE_AND_8};
        fma.rn.{KIND} $0, n, one, offset; }}""",
        "=r,r",
        [words],
        tl.float16 if HALF else tl.bfloat16,
        is_pure=True,
        pack=2,
    )


@triton.jit(do_not_specialize=["rows", "steps", "steps_per_split"])
def _int4_matmul_kernel(
    out_ptr,  # [rows, outputs]
    x_ptr,  # [rows, inputs]
    words_ptr,  # [tiles, steps, TILE, 64]
    scales_ptr,  # [tiles, steps, TILE] two 16-bit floats in each int32
    parts_ptr,  # [splits, rows, outputs]
    arrivals_ptr,  # [programs of one split] zero before and after
    rows,
    outputs,
    inputs,
    steps,
    steps_per_split,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
):
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    split, splits = tl.program_id(2), tl.num_programs(2)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    lanes = tl.arange(0, 64)
    first = split * steps_per_split
    place = (output // TILE * steps + first) * TILE + output % TILE
    words_ptr += place[:, None] * 64 + lanes[None, :]
    scales_ptr += place
    x_ptr += row * inputs + lanes[:, None]
    inputs_in_steps = tl.cdiv(inputs, STEP)

    total = tl.zeros((OUTPUTS, ROWS), tl.float32)
    for step in tl.range(first, tl.minimum(first + steps_per_split, steps), num_stages=3):
        # A second pass over the inputs holds the codes of the first's rounding errors.
        start = tl.where(step < inputs_in_steps, step, step - inputs_in_steps) * STEP
        words, scales = tl.load(words_ptr), tl.load(scales_ptr)
        for group in tl.static_range(2):
            sums = tl.zeros((OUTPUTS, ROWS), tl.float32)
            for nibble in tl.static_range(2 * group, 2 * group + 2):
                at = start + 64 * nibble
                exists = (row < rows) & (at + lanes[:, None] < inputs)
                x = tl.load(x_ptr + at, mask=exists, other=0.0)
                sums = tl.dot(_nibble(words, 4 * nibble, tl.float16 == DTYPE), x, sums)
            scale = (scales >> 16 * group).to(tl.int16).to(DTYPE, bitcast=True)
            total += sums * scale.to(tl.float32)[:, None]
        words_ptr += TILE * 64
        scales_ptr += TILE

    cells = row * outputs + output[:, None]
    inside = (row < rows) & (output[:, None] < outputs)
    if splits == 1:
        tl.store(out_ptr + cells, total, mask=inside)
    else:
        # The last split to arrive adds up all parts, in a fixed order so that results repeat.
        tl.store(parts_ptr + split * rows * outputs + cells, total, mask=inside)
        tl.debug_barrier()
        arrivals_ptr += tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        if tl.atomic_add(arrivals_ptr, 1) == splits - 1:
            total = tl.zeros((OUTPUTS, ROWS), tl.float32)
            for part in tl.static_range(MAX_SPLITS):
                total += tl.load(
                    parts_ptr + part * rows * outputs + cells,
                    mask=inside & (part < splits),
                    other=0.0,
                    cache_modifier=".cg",
                )
            tl.store(out_ptr + cells, total, mask=inside)
            tl.store(arrivals_ptr, 0)


def int4_matmul(
    x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, arrivals: torch.Tensor, outputs: int
) -> torch.Tensor:
    """[rows, outputs], from a contiguous `x` and the result of `pack`."""
    (rows, inputs), steps = x.shape, words.shape[1]
    block = min(max(triton.next_power_of_2(rows), min(LAUNCHES)), max(LAUNCHES))
    launch = LAUNCHES[block]
    grid = triton.cdiv(rows, block), triton.cdiv(outputs, launch.outputs)
    # Split the inputs until one wave of programs fills the GPU.
    room = (
        launch.resident * hardware.describe(x.device).multiprocessors // max(1, grid[0] * grid[1])
    )
    steps_per_split = triton.cdiv(steps, max(1, min(room, steps // 2, MAX_SPLITS.value)))
    splits = triton.cdiv(steps, steps_per_split)
    out = x.new_empty(rows, outputs)
    parts = x.new_empty(splits * rows * outputs if splits > 1 else 1, dtype=torch.float32)
    _int4_matmul_kernel[(*grid, splits)](
        out,
        x,
        words,
        scales,
        parts,
        arrivals,
        rows,
        outputs,
        inputs,
        steps,
        steps_per_split,
        ROWS=block,
        OUTPUTS=launch.outputs,
        num_warps=launch.warps,
        num_stages=3,
        maxnreg=launch.registers,
    )
    return out


def new_arrivals(device: torch.device) -> torch.Tensor:
    """Counters for `int4_matmul`. Launches that share them must not overlap."""
    most = (
        max(launch.resident for launch in LAUNCHES.values())
        * hardware.describe(device).multiprocessors
    )
    return torch.zeros(most, dtype=torch.int32, device=device)


def pack(codes: torch.Tensor, scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The kernel's layout of `round_weight`'s result, which is in whole tiles and steps."""
    tiles = len(codes) // TILE.value
    nibbles = (codes + 8).view(tiles, TILE.value, -1, 4, 64).short().unbind(3)
    words = nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12
    pairs = scales.view(torch.int32).view(tiles, TILE.value, -1)
    return words.transpose(1, 2), pairs.transpose(1, 2)
