"""Capture, replay and update, with the mistakes that the simulator is there to catch."""

import gc

import pytest
import torch
from torch import npu

from vllm_accel.simulator import control, runtime


class Site:
    """A graph of one task that can be updated: it fills `output` with a host value."""

    def __init__(self):
        self.output = torch.zeros(1, device="npu")
        self.graph, self.event, self.side = npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
        with npu.graph(self.graph):
            stream = npu.current_stream()
            self.output.zero_()  # earlier layers
            self.event.wait(stream)
            self.event.reset(stream)
            npu.graph_task_group_begin(stream)
            self.output.fill_(-1)
            self.handle = npu.graph_task_group_end(stream)

    def update(self, *values):
        with npu.stream(self.side):
            npu.graph_task_update_begin(self.side, self.handle)
            for value in values:
                self.output.fill_(value)
            npu.graph_task_update_end(self.side)
        self.event.record(self.side)


def test_a_capture_runs_nothing_and_freezes_host_values(since):
    x, step, graph = torch.zeros(1, device="npu"), torch.tensor(2.0), npu.NPUGraph()
    since()
    with npu.graph(graph):
        x.add_(step)
    step += 100
    assert x.item() == 0
    graph.replay()
    graph.replay()
    assert x.item() == 4
    counted = since()
    assert (counted.captures, counted.replays) == (1, 2)


def test_a_graph_does_not_keep_its_inputs_alive():
    x, graph = torch.ones(12345, device="npu"), npu.NPUGraph()
    with npu.graph(graph):
        y = x + 1
    address = x.data_ptr()
    del x
    tenant = torch.full((12345,), 7.0, device="npu")
    assert tenant.data_ptr() == address
    graph.replay()
    assert y[0].item() == 8


def test_a_record_with_no_update_replays_the_captured_value():
    site = Site()
    site.graph.replay()
    site.event.record(site.side)
    assert site.output.item() == -1


def test_updates_that_wait_for_the_stream_reach_their_own_replay(lazy, since):
    site, seen = Site(), []
    since()
    for value in (1, 2, 3):
        site.side.wait_stream(npu.current_stream())
        site.graph.replay()
        site.update(value)
        seen.append(site.output + 0)
    counted = since()
    assert (counted.updates, counted.host_waits, counted.eager_launches) == (3, 0, 3)
    assert torch.cat(seen).tolist() == [1, 2, 3]


def test_an_update_that_does_not_wait_overtakes_the_replay_before(lazy):
    site, seen = Site(), []
    for value in (1, 2):
        site.graph.replay()
        site.update(value)
        seen.append(site.output + 0)
    with pytest.raises(RuntimeError, match="deadlock"):
        npu.synchronize()
    site.event.record(site.side)
    assert torch.cat(seen).tolist() == [2, 2]


def test_a_replay_with_no_record_is_reported_as_a_deadlock():
    site = Site()
    site.graph.replay()
    with pytest.raises(RuntimeError, match="deadlock"):
        site.output.item()
    site.update(5)
    assert site.output.item() == 5


def test_an_update_must_have_as_many_tasks_as_its_group():
    with pytest.raises(RuntimeError, match="update of 2 tasks for a group of 1"):
        Site().update(1, 2)


@pytest.mark.parametrize(
    "blocking", [torch.Tensor.item, torch.Tensor.cpu, lambda x: x.copy_(torch.ones(1))]
)
def test_the_host_cannot_wait_during_a_capture(blocking):
    x, graph = torch.ones(1, device="npu"), npu.NPUGraph()
    with npu.graph(graph), pytest.raises(RuntimeError, match="during its capture"):
        blocking(x)
    with pytest.raises(RuntimeError, match="capture failed"):
        graph.replay()


def test_graphs_hold_streams_and_kernels_until_they_are_destroyed(since):
    x = torch.zeros(1, device="npu")
    side = npu.Stream()

    def capture():
        graph = npu.NPUGraph()
        with npu.stream(side):
            graph.capture_begin()
            x.add_(1)
            graph.capture_end()
        return graph

    capture()
    gc.collect()
    x.add_(1)  # a launch frees the kernels of destroyed graphs
    kernels = len(runtime._kernels)
    since()
    graphs = [capture(), capture()]
    counted = since()
    assert (counted.live_graphs, counted.live_streams) == (2, 2)
    with control.configured(stream_quota=1), pytest.raises(RuntimeError, match="207008"):
        capture()
    graphs.clear()
    x.add_(1)
    counted = since()
    assert (counted.live_graphs, counted.live_streams) == (-2, -2)
    leaked = len(runtime._kernels) - kernels  # not in the assert: pytest would print freed memory
    assert leaked == 0
