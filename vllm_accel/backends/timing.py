"""Times alternatives at start-up, so that a device that we have never seen gets the faster one."""

from collections.abc import Callable
from itertools import pairwise

import torch

REPEATS = 4


def time_from_graphs(*alternatives: Callable[[], object]) -> list[float]:
    """The best time of each, in seconds. Each must have run once, so that it compiles nothing.

    They take turns, so that a change of clock speed or a busy neighbour touches all alike.
    """
    stream, graphs = torch.cuda.current_stream(), []
    for work in alternatives:
        graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph):
            work()
    marks = [stream.record_event(torch.cuda.Event(enable_timing=True))]
    for graph in graphs * REPEATS:
        graph.replay()
        marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    times = [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]
    return [min(times[index :: len(graphs)]) for index in range(len(graphs))]
