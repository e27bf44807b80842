"""Capture and replay, with no attention."""

import torch
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture

from vllm_accel.backends.base import current_backend
from vllm_accel.selftest.common.basics import add_one
from vllm_accel.selftest.compare import capture, expect_equal
from vllm_accel.selftest.registry import Skipped, check


@check("every graph", "pass --enforce-eager; on an NPU, first try TASK_QUEUE_ENABLE=0")
def launch_order(device: torch.device) -> None:
    """Replays, operators and Triton launches take different routes to the device."""
    values = torch.zeros(200, dtype=torch.int32, device=device)
    graph, _ = capture(lambda: add_one(values.mul_(2)))
    values.zero_()
    expected = 0
    for _ in range(10):  # with no host wait in between
        graph.replay()
        add_one(values)
        values.mul_(-1)
        expected = -(2 * expected + 2)
    expect_equal(values, [expected] * 200)


@check(
    "piecewise graphs, which serve steps with prompts",
    """pass --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'""",
)
def piecewise(device: torch.device) -> None:
    values = torch.zeros(200, dtype=torch.int32, device=device)
    add_one(values)
    torch.accelerator.synchronize()
    pieces = BreakableCUDAGraphCapture(torch.cuda.graph_pool_handle())
    with torch.cuda.stream(torch.cuda.Stream()), pieces:
        for _ in range(2):
            values.copy_(values * 3)  # through a temporary of the shared pool
            pieces.add_eager(lambda: add_one(values))
        values.neg_()
    torch.accelerator.synchronize()
    values.fill_(1)
    pieces.replay()
    expect_equal(values, [-13] * 200)


@check(
    "start-up with a large capture plan",
    "lower --max-num-seqs, or give fewer capture sizes in --compilation-config",
)
def most_graphs(device: torch.device) -> str:
    if (limit := current_backend().capabilities.max_graphs) is None:
        raise Skipped("This device sets no limit on the number of graphs.")
    count, graphs = torch.zeros(1, dtype=torch.int32, device=device), []
    torch.accelerator.synchronize()
    pool = torch.cuda.graph_pool_handle()
    try:
        # `torch.cuda.graph` would collect garbage before each capture.
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(limit):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool)
                count.add_(1)
                graph.capture_end()
                graphs.append(graph)
        for graph in graphs:
            graph.replay()
        expect_equal(count, [limit])
    except RuntimeError as error:
        error.add_note(f"after {len(graphs)} of {limit} graphs")
        raise
    finally:
        for graph in graphs:
            graph.reset()
    return f"{limit} graphs were alive at once."
