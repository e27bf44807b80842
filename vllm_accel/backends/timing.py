"""Times alternatives at start-up, so that a device that we have never seen gets the faster one."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean

import torch

from vllm_accel.backends.quiet import quiet_device

# On a quiet GPU one round settles it. A graph's first replay also uploads it.
REPLAYS_IN_A_ROUND, MAX_ROUNDS = 4, 8
_SAME = 1.01


def time_from_graphs(*alternatives: Callable[[], object]) -> list[float]:
    """The time of each, in seconds. Each must have run once, so that it compiles nothing."""
    graphs = []
    for work in alternatives:
        graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph):
            work()
    return settled_times(lambda: _time_round(graphs))


@quiet_device()
def settled_times(time_round: Callable[[], Sequence[Sequence[float]]]) -> list[float]:
    """`time_round` gives some samples for each alternative.

    Another process on the GPU interrupts most replays, each by a different amount. So a best time
    counts only once two more samples match it. If that never happens, means still compare fairly.
    """
    samples = [sorted(each) for each in time_round()]
    for _ in range(MAX_ROUNDS - 1):
        if _settled(samples):
            break
        samples = [sorted([*old, *new]) for old, new in zip(samples, time_round(), strict=True)]
    if _settled(samples):
        return [each[0] for each in samples]
    return [fmean(each[: len(each) * 3 // 4]) for each in samples]


def _settled(samples: list[list[float]]) -> bool:
    return all(each[2] <= _SAME * each[0] for each in samples)


def _time_round(graphs: list[torch.cuda.CUDAGraph]) -> list[list[float]]:
    """The graphs take turns, so that a change of clock speed touches all alike."""
    stream = torch.cuda.current_stream()
    marks = [stream.record_event(torch.cuda.Event(enable_timing=True))]
    for graph in graphs * REPLAYS_IN_A_ROUND:
        graph.replay()
        marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    times = [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]
    return [times[index :: len(graphs)] for index in range(len(graphs))]
