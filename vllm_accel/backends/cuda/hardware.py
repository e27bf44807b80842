"""What the kernels' launchers need to know about a GPU."""

import functools
from typing import NamedTuple

import torch


class Gpu(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program can have
    # From Hopper on, a kernel can start before the one ahead of it has ended.
    dependent_launch: bool


@functools.cache
def describe(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.multi_processor_count, found.shared_memory_per_block_optin, found.major >= 9)
