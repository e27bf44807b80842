"""Attention inside ACL graphs: each replay must see its own lengths."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch_npu import npu

from tests.npu.paged import MAX_LEN, PagedLayer, lengths
from vllm_accel.backends.npu.refusals import HEAD_SIZES
from vllm_accel.simulator import control

simulated = pytest.mark.skipif(not control.is_active(), reason="reads the simulator's counters")


@pytest.fixture(autouse=True)
def device_far_behind_the_host():
    with control.configured(lazy=True) if control.is_active() else nullcontext():
        yield
        npu.synchronize()


class Graph:
    """Attention calls over one uniform batch. `passes` holds a layer and a draft step for each."""

    def __init__(self, parameters, passes, num_reqs, query_len, key="key"):
        self.parameters, self.passes, self.key = parameters, passes, key
        self.query_len = query_len
        self.query = passes[0][0].queries(num_reqs * query_len)
        self._query = self.query.npu()
        self.outputs = [torch.empty_like(self._query) for _ in passes]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph), parameters.recording(key):
            for (layer, step), output in zip(passes, self.outputs, strict=True):
                metadata = layer.metadata([query_len] * num_reqs, [query_len] * num_reqs)
                metadata.draft_step = step
                # Temporaries of the graph's pool, as in a model.
                output.copy_(layer.attend(self._query.clone(), metadata))

    def replay(self, seq_lens, source=None):
        """Draft step s is s tokens longer. Returns a check that may wait for the device."""
        source = source or (lambda step: lengths(self.query_len, [n + step for n in seq_lens]))
        self.parameters.replay(self.key, self.graph.replay, source)
        outputs = [output.clone() for output in self.outputs]

        def check():
            query_lens = [self.query_len] * len(seq_lens)
            for (layer, step), output in zip(self.passes, outputs, strict=True):
                layer.check(output, self.query, query_lens, [n + step for n in seq_lens])

        return check


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("query_len", [1, 4])
@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_queued_replays_keep_their_own_lengths(backend, head_size, query_len, window):
    graph = Graph(
        backend.new_graph_parameters(), [(PagedLayer(head_size, window), 0)], 3, query_len
    )
    batches = ([4, 128, 129], [5], [MAX_LEN, 7], [MAX_LEN, 7], [9, 8, 7])
    for check in [graph.replay(seq_lens) for seq_lens in batches]:
        check()


def test_every_group_and_draft_step_is_updated(backend):
    full, windowed = PagedLayer(), PagedLayer(window=3)
    passes = [(layer, step) for step in range(3) for layer in (full, windowed)]
    graph = Graph(backend.new_graph_parameters(), passes, 2, 1)
    for check in [graph.replay([127, 2]), graph.replay([5])]:
        check()


def test_roles_and_shapes_never_share_sites(backend):
    layer = PagedLayer()
    prefill, decode = backend.new_graph_parameters(), backend.new_graph_parameters()
    one_by_four = Graph(prefill, [(layer, 0)], 1, 4, key=4)
    two_by_four = Graph(prefill, [(layer, 0)], 2, 4, key=8)
    four_by_one = Graph(decode, [(layer, 1)], 4, 1, key=4)
    checks = [one_by_four.replay([9]), four_by_one.replay([3, 4, 5, 6]), two_by_four.replay([5, 6])]
    for check in checks:
        check()


@simulated
def test_each_site_is_updated_once_and_later_steps_are_asked_for_last(backend):
    layer = PagedLayer()
    graph = Graph(backend.new_graph_parameters(), [(layer, s) for s in (0, 0, 1, 1, 2)], 1, 1)
    start, asked = control.counters(), []

    def source(step):
        so_far = control.counters() - start
        asked.append((step, so_far.replays, so_far.updates))
        return lengths(1, [5 + step])

    check = graph.replay([5], source)
    total = control.counters() - start
    assert asked == [(0, 1, 0), (1, 1, 2), (2, 1, 4)]
    assert (total.updates, total.host_waits) == (5, 0)
    check()


def test_one_workspace_serves_all_graphs_and_goes_with_them(backend):
    layer = PagedLayer()
    gc.collect()
    graphs = [Graph(backend.new_graph_parameters(), [(layer, 0)] * 3, n, 4) for n in (4, 2, 1)]
    sites = [site for graph in graphs for site in graph.parameters._sites["key"]]
    assert len(sites) == 9
    assert len({site.workspace.data_ptr() for site in sites}) == 1

    del graphs, sites
    gc.collect()
    assert backend._graph_resources._workspace() is None


def test_a_larger_graph_gets_a_larger_workspace(backend):
    layer = PagedLayer()
    small, large = (Graph(backend.new_graph_parameters(), [(layer, 0)], n, 4) for n in (1, 6))
    large.replay([MAX_LEN] * 6)()
    small.replay([MAX_LEN])()


@pytest.mark.parametrize("wrong", [lengths(1, [5]), lengths(4, [5, 5, 5])])
def test_a_batch_of_another_shape_is_an_error_and_no_hang(backend, wrong):
    graph = Graph(backend.new_graph_parameters(), [(PagedLayer(), 0)] * 2, 2, 4)
    with pytest.raises(RuntimeError, match="2 requests of 4 tokens"):
        graph.replay([], lambda step: wrong)
    graph.replay([9, 130])()


def test_a_capture_that_nobody_records_is_an_error():
    layer = PagedLayer()
    query, metadata = layer.queries(1).npu(), layer.metadata([1], [1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="recording"):
        layer.attend(query, metadata)
