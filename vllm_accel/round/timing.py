"""Times a round of each captured shape, for the depth policy."""

import math
import time
from collections.abc import Callable, Iterable

import torch

from vllm_accel.backends.quiet import quiet_device
from vllm_accel.round.shape import RoundShape
from vllm_accel.scheduling.costs import CostTable

# The fastest counts: a graph's first replay also uploads it. Each pass goes through all shapes, so
# that a burst of work from another process cannot spoil every sample of one.
PASSES = 3


@quiet_device()
def time_rounds(
    shapes: Iterable[RoundShape], prepare_round: Callable[[RoundShape], Callable[[], None]]
) -> CostTable:
    best = dict.fromkeys(sorted(shapes, key=lambda shape: shape.rows), math.inf)
    for shape in [*best] * PASSES:
        run_round = prepare_round(shape)
        torch.accelerator.synchronize()
        start = time.perf_counter()
        run_round()
        torch.accelerator.synchronize()
        best[shape] = min(best[shape], time.perf_counter() - start)
    table: CostTable = {}
    for shape, seconds in best.items():
        table.setdefault(shape.drafts, []).append((shape.rows, seconds))
    return table
