"""torch_npu's own HCCL process group, between two processes that each have a simulated NPU."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import npu

from vllm_accel.simulator import control

PATIENCE_S = 200


class Ranks:
    """Calls `function(rank, group)` in both processes. Each call gets a new communicator."""

    def __init__(self, store):
        spawn = multiprocessing.get_context("spawn")
        self._processes = [ProcessPoolExecutor(1, spawn) for _ in range(2)]
        started = [p.submit(_start, rank, store) for rank, p in enumerate(self._processes)]
        self._pids = [future.result(PATIENCE_S) for future in started]

    def __call__(self, function, *args):
        return [future.result(PATIENCE_S) for future in self.submit(function, *args)]

    def errors(self, function, *args):
        return [str(future.exception(PATIENCE_S)) for future in self.submit(function, *args)]

    def submit(self, function, *args):
        return [process.submit(_call, function, *args) for process in self._processes]

    def stop(self):
        for child in multiprocessing.active_children():
            if child.pid in self._pids:
                child.kill()


def _start(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    npu.set_device(rank)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    return os.getpid()


def _call(function, *args):
    try:
        return function(dist.get_rank(), dist.new_group(backend="hccl"), *args)
    finally:
        dist.barrier()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(tmp_path_factory.mktemp("ranks") / "store")
    yield ranks
    ranks.stop()


def _connect(group):
    dist.all_reduce(torch.zeros(1, device="npu"), group=group)
    npu.synchronize()


def _each_collective(rank, group, dtype):
    mine = torch.tensor([1, 2, 3, 4], dtype=dtype, device="npu") * (1, 10)[rank]
    summed, largest, sent = mine.clone(), mine.clone(), mine.clone()
    gathered, scattered = mine.new_empty(8), mine.new_empty(2)
    dist.all_reduce(summed, group=group)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
    dist.broadcast(sent, 1, group=group)
    dist.all_gather_single(gathered, mine, group=group)
    dist.reduce_scatter_single(scattered, mine, group=group)
    return [each.tolist() for each in (summed, largest, sent, gathered, scattered)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int32, torch.int64])
def test_results(ranks, dtype):
    common = [[11, 22, 33, 44], [10, 20, 30, 40], [10, 20, 30, 40], [1, 2, 3, 4, 10, 20, 30, 40]]
    assert ranks(_each_collective, dtype) == [[*common, [11, 22]], [*common, [33, 44]]]


def _large(rank, group):
    values = torch.full((4 << 20,), rank + 1, device="npu", dtype=torch.int32)
    dist.all_reduce(values, group=group)
    return values.min().item(), values.max().item()


def test_more_data_than_a_socket_holds(ranks):
    assert ranks(_large) == [(3, 3)] * 2


def _unawaited(rank, group):
    _connect(group)
    value = torch.ones(1, device="npu")
    with control.configured(lazy=True):
        before = control.counters()
        work = dist.all_reduce(value.mul_(rank + 2), group=group, async_op=True)
        waits = (control.counters() - before).host_waits
        early = value.item()
        dist.barrier()
        work.wait()
        return waits, early, value.item()


def test_a_collective_is_ordered_by_streams_and_not_by_the_host(ranks):
    """It runs after the multiplication, and a stream that does not wait for it reads too soon."""
    assert ranks(_unawaited) == [(0, 2, 5), (0, 3, 5)]


def _one_host_waits(rank, group):
    _connect(group)
    value = torch.ones(1, device="npu")
    with control.configured(lazy=True):
        for _ in range(3):
            dist.all_reduce(value.add_(rank), group=group)
        result = value.item() if rank == 0 else None
        dist.barrier()
    return result


def test_a_lazy_device_works_for_another_ranks_wait(ranks):
    assert ranks(_one_host_waits) == [15, None]


def _replayed(rank, group):
    _connect(group)
    value, graph, before = torch.zeros(2, device="npu"), npu.NPUGraph(), control.counters()
    with npu.graph(graph):
        doubled = value * 2
        dist.all_reduce(doubled, group=group)
        result = doubled + 1
    streams, results = (control.counters() - before).live_streams, []
    for step in (1, 5):
        value.fill_(step + rank)
        before = control.counters()
        graph.replay()
        counted = control.counters() - before
        results.append((result.tolist(), counted.eager_launches, counted.host_waits))
    return streams, results


def test_a_graph_replays_its_collective_and_holds_a_stream_for_it(ranks):
    assert ranks(_replayed) == [(2, [([7, 7], 0, 0), ([23, 23], 0, 0)])] * 2


def _disagree(rank, group, how):
    _connect(group)
    how, value = how if rank else None, torch.ones(4, device="npu")
    if how == "operation":
        dist.all_gather_single(value.new_empty(8), value, group=group)
    elif how == "graph":
        with npu.graph(graph := npu.NPUGraph()):
            dist.all_reduce(value, group=group)
        graph.replay()
    else:
        value = {"shape": value[:3], "dtype": value.int()}.get(how, value)
        dist.all_reduce(value, dist.ReduceOp.MAX if how == "max" else dist.ReduceOp.SUM, group)
    npu.synchronize()


@pytest.mark.parametrize(
    ("how", "other"),
    [
        ("operation", "HcclAllGather(4 x float32, eager)"),
        ("shape", "HcclAllReduce(3 x float32, sum, eager)"),
        ("dtype", "HcclAllReduce(4 x int32, sum, eager)"),
        ("max", "HcclAllReduce(4 x float32, max, eager)"),
        ("graph", "HcclAllReduce(4 x float32, sum, in a graph)"),
    ],
)
def test_a_mismatch_is_reported_on_every_rank(ranks, how, other):
    for error in ranks.errors(_disagree, how):
        assert f"rank 0 runs HcclAllReduce(4 x float32, sum, eager); rank 1 runs {other}" in error


def _alone(rank, group, absent, variable):
    if variable == "HCCL_EXEC_TIMEOUT":
        _connect(group)
    if rank != absent:
        with patch.dict(os.environ, {variable: "1"}):
            _connect(group)


@pytest.mark.parametrize(
    ("absent", "variable"),
    [(0, "HCCL_EXEC_TIMEOUT"), (1, "HCCL_EXEC_TIMEOUT"), (1, "HCCL_CONNECT_TIMEOUT")],
)
def test_a_rank_that_never_comes_is_named(ranks, absent, variable):
    error = ranks.errors(_alone, absent, variable)[1 - absent]
    assert f"rank {absent} never came ({variable}=1 seconds)" in error


def _on_one_device(rank, group):
    with patch.dict(os.environ, ASCEND_RT_VISIBLE_DEVICES=("1,0", "0,1")[rank]):
        _connect(group)


def test_two_ranks_cannot_share_a_device(ranks):
    for error in ranks.errors(_on_one_device):
        assert "rank 0 is on NPU 1, rank 1 is on NPU 1" in error


def _die_between_replays(rank, group):
    _connect(group)
    value, graph = torch.ones(1, device="npu"), npu.NPUGraph()
    with npu.graph(graph):
        dist.all_reduce(value, group=group)
    graph.replay()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    graph.replay()
    with pytest.raises(RuntimeError) as caught:
        npu.synchronize()
    dist.barrier = lambda: None  # nobody is left to meet
    return str(caught.value)


def test_a_rank_that_dies_is_named(ranks):
    """This ends a process, and so the module."""
    survivor, _ = ranks.submit(_die_between_replays)
    assert "rank 1 died. Rank 0 was in collective 3, HcclAllReduce" in survivor.result(PATIENCE_S)
