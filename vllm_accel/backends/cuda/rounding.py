"""Rounds activations to FP8, as the matmul that reads them asks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.launching import launch
from vllm_accel.backends.fused_pass import FP8_GROUP, Fp8

GROUP = tl.constexpr(FP8_GROUP)
LARGEST = tl.constexpr(448.0)
_SMALLEST_SCALE = tl.constexpr(1 / (448.0 * 512))  # vLLM's


class Rounded(NamedTuple):
    values: torch.Tensor  # FP8 [rows, width]
    scales: torch.Tensor  # fp32 [rows, groups or 1]

    @staticmethod
    def empty(rows: int, width: int, fp8: Fp8, device: torch.device) -> "Rounded":
        groups = triton.cdiv(width, FP8_GROUP) if fp8.grouped else 1
        return Rounded(
            torch.empty(rows, width, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(rows, groups, dtype=torch.float32, device=device),
        )


def rounding_arguments(out: Rounded | None, fp8: Fp8 | None) -> dict[str, object]:
    """For a kernel that calls `store_rounded` unless `rounded_ptr` is None."""
    return {
        "rounded_ptr": out and out.values,
        "rounded_scales_ptr": out and out.scales,
        "input_scale_ptr": fp8 and fp8.input_scale,
        "GROUPED": fp8 is not None and fp8.grouped,
    }


@triton.jit
def scale_for(largest):
    return tl.maximum(largest / LARGEST, _SMALLEST_SCALE)


@triton.jit
def to_fp8(values, scale):
    return tl.clamp(values * (1.0 / scale), -LARGEST, LARGEST).to(tl.float8e4nv)


@triton.jit
def grouped_columns(BLOCK: tl.constexpr):
    return tl.arange(0, BLOCK // GROUP)[:, None] * GROUP + tl.arange(0, GROUP)


@triton.jit
def store_rounded(
    values,  # fp32 [groups, GROUP], with zeros past WIDTH
    row,
    rounded_ptr,
    rounded_scales_ptr,
    input_scale_ptr,
    WIDTH: tl.constexpr,
    GROUPED: tl.constexpr,
):
    if GROUPED:
        GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
        group = tl.arange(0, values.shape[0])[:, None]
        scale = scale_for(tl.max(tl.abs(values), 1, keep_dims=True))
        tl.store(rounded_scales_ptr + row * GROUPS + group, scale, mask=group < GROUPS)
    else:
        if input_scale_ptr is None:
            scale = scale_for(tl.max(tl.abs(values)))
        else:
            scale = tl.load(input_scale_ptr)
        tl.store(rounded_scales_ptr + row, scale)
    column = grouped_columns(values.shape[0] * GROUP)
    tl.store(rounded_ptr + row * WIDTH + column, to_fp8(values, scale), mask=column < WIDTH)


@triton.jit
def _round_kernel(
    x_ptr,
    rounded_ptr,
    rounded_scales_ptr,
    input_scale_ptr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUPED: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    if DEPENDENT:
        gdc_launch_dependents()
        gdc_wait()
    row, column = tl.program_id(0), grouped_columns(BLOCK)
    x = tl.load(x_ptr + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    store_rounded(x, row, rounded_ptr, rounded_scales_ptr, input_scale_ptr, WIDTH, GROUPED)


def row_launch(width: int) -> dict[str, int]:
    """For a kernel whose programs each hold a whole row."""
    block = max(triton.next_power_of_2(width), FP8_GROUP)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}


def round_rows(x: torch.Tensor, fp8: Fp8) -> Rounded:
    rows, width = x.shape
    out = Rounded.empty(rows, width, fp8, x.device)
    dependent = hardware.describe(x.device).dependent_launch
    launch(
        _round_kernel,
        (rows,),
        x,
        **rounding_arguments(out, fp8),
        **row_launch(width),
        DEPENDENT=dependent,
        launch_pdl=dependent,
    )
    return out
