"""Times a round of each captured shape, for the depth policy."""

import time
from collections.abc import Callable, Iterable

import torch
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_accel.scheduling.costs import CostTable

# The fastest counts: a graph's first replay also uploads it.
REPEATS = 3


def time_rounds(
    shapes: Iterable[BatchExecutionDescriptor],
    prepare_round: Callable[[BatchExecutionDescriptor], Callable[[], None]],
) -> CostTable:
    table: CostTable = {}
    for shape in sorted(shapes, key=lambda shape: shape.num_reqs):
        run_round, samples = prepare_round(shape), []
        torch.accelerator.synchronize()
        for _ in range(REPEATS):
            start = time.perf_counter()
            run_round()
            torch.accelerator.synchronize()
            samples.append(time.perf_counter() - start)
        table.setdefault(shape.uniform_token_count - 1, []).append((shape.num_reqs, min(samples)))
    return table
