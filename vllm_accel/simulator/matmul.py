"""Half-precision matrix products by way of fp32, which most CPUs do several times faster."""

import torch
from torch import Tensor

_COLUMNS = 256  # converted at a time, so that they stay in the CPU's cache


def matmul(left: Tensor, right: Tensor) -> Tensor:
    halves = left.dtype == right.dtype and left.dtype in (torch.float16, torch.bfloat16)
    # For one or two rows, converting `right` costs more than it saves.
    if not halves or right.dim() != 2 or left.numel() <= 2 * left.size(-1):
        return left @ right
    return in_fp32(left, right)


def in_fp32(left: Tensor, right: Tensor) -> Tensor:
    left = left.float()
    return torch.cat([left @ columns.float() for columns in right.split(_COLUMNS, -1)], -1)
