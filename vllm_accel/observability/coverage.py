"""Which batches a role's graphs cover, and what it cost to capture them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Coverage:
    mode: str
    count: int
    max_requests: int  # in a full graph
    max_tokens: int  # in any graph


@dataclass
class CaptureCost:
    num_bytes: int = 0
    seconds: float = 0.0


@contextmanager
def measure_capture() -> Iterator[CaptureCost]:
    """The cost is filled in when the block ends."""
    cost, free_before, start = CaptureCost(), _free_bytes(), time.perf_counter()
    yield cost
    cost.num_bytes = max(0, free_before - _free_bytes())
    cost.seconds = time.perf_counter() - start


def _free_bytes() -> int:
    torch.accelerator.synchronize()
    torch.accelerator.empty_cache()
    return torch.accelerator.get_memory_info()[0]
