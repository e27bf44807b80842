"""What the kernels' launchers need to know about a GPU."""

import functools
from typing import Any, NamedTuple

import torch


class Gpu(NamedTuple):
    capability: int  # 90 for Hopper
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program can have

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel can start before the one ahead of it has ended."""
        return self.capability >= 90


@functools.cache
def describe(device: torch.device) -> Gpu:
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    return Gpu(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
