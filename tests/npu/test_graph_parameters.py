"""The sites and workspaces of attention in ACL graphs. `selftest` checks the plain replays."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch_npu import npu

from vllm_accel.selftest.npu.paged import MAX_LEN, AttentionGraph, PagedLayer, lengths
from vllm_accel.simulator import control

simulated = pytest.mark.skipif(not control.is_active(), reason="reads the simulator's counters")


@pytest.fixture(autouse=True)
def device_far_behind_the_host():
    with control.configured(lazy=True) if control.is_active() else nullcontext():
        yield
        npu.synchronize()


def test_roles_and_shapes_never_share_sites(backend):
    layer = PagedLayer()
    prefill, decode = backend.new_graph_parameters(), backend.new_graph_parameters()
    one_by_four = AttentionGraph(prefill, [(layer, 0)], 1, 4, key=4)
    two_by_four = AttentionGraph(prefill, [(layer, 0)], 2, 4, key=8)
    four_by_one = AttentionGraph(decode, [(layer, 1)], 4, 1, key=4)
    checks = [one_by_four.replay([9]), four_by_one.replay([3, 4, 5, 6]), two_by_four.replay([5, 6])]
    for check in checks:
        check()


@simulated
def test_each_site_is_updated_once_and_later_steps_are_asked_for_last(backend):
    layer = PagedLayer()
    graph = AttentionGraph(
        backend.new_graph_parameters(), [(layer, s) for s in (0, 0, 1, 1, 2)], 1, 1
    )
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
    graphs = [
        AttentionGraph(backend.new_graph_parameters(), [(layer, 0)] * 3, n, 4) for n in (4, 2, 1)
    ]
    sites = [site for graph in graphs for site in graph.parameters._sites[0]]
    assert len(sites) == 9
    assert len({site.workspace.data_ptr() for site in sites}) == 1

    del graphs, sites
    gc.collect()
    assert backend._graph_resources._workspace() is None


def test_a_larger_graph_gets_a_larger_workspace(backend):
    layer = PagedLayer()
    small, large = (
        AttentionGraph(backend.new_graph_parameters(), [(layer, 0)], n, 4) for n in (1, 6)
    )
    (small_site,), (large_site,) = (graph.parameters._sites[0] for graph in (small, large))
    assert large_site.workspace.nbytes >= large_site.call.new_workspace().nbytes
    assert large_site.workspace.nbytes > small_site.workspace.nbytes
    check_large, check_small = large.replay([MAX_LEN] * 6), small.replay([MAX_LEN])
    check_large()
    check_small()


@pytest.mark.parametrize("wrong", [lengths(1, [5]), lengths(4, [5, 5, 5])])
def test_a_batch_of_another_shape_is_an_error_and_no_hang(backend, wrong):
    graph = AttentionGraph(backend.new_graph_parameters(), [(PagedLayer(), 0)] * 2, 2, 4)
    with pytest.raises(RuntimeError, match="2 requests of 4 tokens"):
        graph.replay([], lambda step: wrong)
    graph.replay([9, 130])()


def test_a_capture_that_nobody_records_is_an_error():
    layer = PagedLayer()
    query, metadata = layer.queries(1).npu(), layer.metadata([1], [1])
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="recording"):
        layer.attend(query, metadata)
