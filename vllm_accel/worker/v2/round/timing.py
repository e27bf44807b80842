"""Times a round of each captured shape, for the depth policy."""

import time
from collections.abc import Callable, Iterable

import torch

from vllm_accel.scheduling.costs import CostTable
from vllm_accel.worker.v2.shape import RoundShape

# The fastest counts: a graph's first replay also uploads it.
REPEATS = 3


def time_rounds(
    shapes: Iterable[RoundShape], prepare_round: Callable[[RoundShape], Callable[[], None]]
) -> CostTable:
    table: CostTable = {}
    for shape in sorted(shapes, key=lambda shape: shape.rows):
        run_round, samples = prepare_round(shape), []
        torch.accelerator.synchronize()
        for _ in range(REPEATS):
            start = time.perf_counter()
            run_round()
            torch.accelerator.synchronize()
            samples.append(time.perf_counter() - start)
        table.setdefault(shape.num_drafts, []).append((shape.rows, min(samples)))
    return table
