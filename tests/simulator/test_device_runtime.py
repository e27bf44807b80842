"""Streams, events, memory and PyTorch's own operators."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import npu

from vllm_accel.simulator import control, runtime
from vllm_accel.simulator.errors import SimulatorError
from vllm_accel.simulator.tensors import alias

EXPRESSIONS = {
    "scalars": lambda x: (x.long() + 1, x.long() + 1.0, x.long() + True),
    "strided": lambda x: x.t()[1::2] * 2,
    "in place": lambda x: x.clone()[:, 1].mul_(3),
    "out": lambda x: torch.add(x, x, out=x.new_empty(0)),
    "several results": lambda x: tuple(x.topk(2)),
    "indexing": lambda x: x[torch.tensor([2, 0]), 1:],
    "mask": lambda x: x[x > 0],
    "shape from data": lambda x: (x > 0).nonzero(),
    "bf16 product": lambda x: x.bfloat16() @ x.bfloat16().repeat(100, 1).t(),
    "empty": lambda x: x[:0] + 1,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_operators_agree_with_the_cpu(name, is_lazy):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0))
    with control.configured(lazy=is_lazy):
        result = EXPRESSIONS[name](x.npu())
        torch.testing.assert_close(result, EXPRESSIONS[name](x), check_device=False)


def test_results_follow_the_default_dtype():
    for dtype in (torch.float16, torch.float32):
        torch.set_default_dtype(dtype)
        assert torch.ones(3, device="npu").dtype == dtype


def test_zeroing_a_large_slice_stops_at_its_ends():
    x = torch.ones(3 << 20, dtype=torch.uint8, device="npu")
    x[5:-7].zero_()
    assert x.cpu().nonzero().flatten().tolist() == [*range(5), *range(len(x) - 7, len(x))]


def test_a_host_tensor_is_refused():
    with pytest.raises(SimulatorError, match="`other` is on cpu"):
        torch.ones(2, device="npu") + torch.ones(2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float8_e4m3fn])
def test_dtypes_that_ascend_lacks_are_refused(dtype):
    with pytest.raises(SimulatorError, match=str(dtype)):
        torch.empty(2, dtype=dtype, device="npu").fill_(1)


def test_a_result_in_fp64_is_refused():
    with pytest.raises(SimulatorError, match="float64"):
        torch.ones(2, device="npu").cumsum(0, dtype=torch.float64)


@pytest.mark.skipif(npu.device_count() < 2, reason="needs --devices 2")
def test_an_operator_runs_on_the_device_of_its_arguments():
    first, second = torch.ones(2, device="npu:0"), torch.ones(2, device="npu:1")
    assert (second + 1).device == second.device
    assert (first + (second + 1).to("npu:0")).tolist() == [3, 3]
    with pytest.raises(SimulatorError, match=r"on NPUs \[0, 1\]"):
        first + second


def test_random_numbers_follow_the_device_generator_and_leave_the_host_alone():
    host_state = torch.get_rng_state()
    draws = []
    for seed in (1, 1, 2):
        generator = torch.Generator("npu").manual_seed(seed)
        draws.append([torch.rand(4, device="npu", generator=generator).tolist() for _ in range(2)])
    assert draws[0] == draws[1] != draws[2]
    assert draws[0][0] != draws[0][1]
    assert torch.equal(torch.get_rng_state(), host_state)


def test_a_lazy_device_runs_only_what_a_wait_needs(lazy):
    x = torch.tensor([0]).npu()
    x += 1
    event = npu.current_stream().record_event()
    x += 1
    assert (alias(x).item(), event.query()) == (0, False)
    event.synchronize()
    assert alias(x).item() == 1
    assert x.item() == 2


@pytest.mark.parametrize("waits", [True, False])
def test_a_lazy_device_exposes_a_missing_wait_between_streams(lazy, waits):
    x, side = torch.tensor([0]).npu(), npu.Stream()
    x += 1
    if waits:
        side.wait_stream(npu.current_stream())
    with npu.stream(side):
        assert (x + 0).item() == int(waits)
    npu.synchronize()


@pytest.mark.parametrize(("pinned", "seen"), [(True, 2), (False, 1)])
def test_pinned_memory_is_read_when_the_copy_runs(lazy, pinned, seen):
    host = torch.ones(1, pin_memory=pinned)
    device = host.to("npu", non_blocking=True)
    host += 1
    assert device.item() == seen


def test_polling_a_lazy_device_ends(lazy):
    torch.ones(1, device="npu")
    event = npu.current_stream().record_event()
    assert any(event.query() for _ in range(2000))


def test_counters_tell_an_overlapped_wait_from_an_idle_one(since):
    x, host = torch.ones(1, device="npu"), torch.empty(1, pin_memory=True)
    since()
    host.copy_(x, non_blocking=True)
    event = npu.current_stream().record_event()
    x += 1
    event.synchronize()
    counted = since()
    assert (counted.eager_copies, counted.eager_launches) == (1, 1)
    assert (counted.host_waits, counted.idle_host_waits) == (1, 0)

    npu.current_stream().record_event().synchronize()
    x.item()
    x.cpu()
    counted = since()
    assert (counted.host_waits, counted.idle_host_waits) == (3, 3)


def test_a_kernel_fault_is_reported_once_at_the_next_wait(lazy):
    x = torch.ones(2, device="npu")
    x.index_select(0, torch.tensor([5]).npu())
    with pytest.raises(RuntimeError, match="index_select failed on the device"):
        npu.synchronize()
    assert x.tolist() == [1, 1]


def test_an_interrupt_inside_a_kernel_reaches_the_program():
    def interrupted():
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        runtime.launch("kernel", interrupted, 0)


def test_device_memory_is_counted_and_runs_out(since):
    npu.empty_cache()
    since()
    with control.configured(memory_bytes=control.counters().memory_bytes + (100 << 20)):
        block = torch.empty(64 << 20, dtype=torch.uint8, device="npu")
        assert since().memory_bytes >= 64 << 20
        with pytest.raises(RuntimeError, match="out of memory"):
            torch.empty_like(block)
    del block
    npu.empty_cache()
    assert since().memory_bytes <= -(64 << 20)


def test_a_thread_may_wait_for_a_record_that_another_has_yet_to_make():
    signal, side = npu.ExternalEvent(), npu.Stream()
    signal.wait(side)
    waits = control.counters().host_waits
    with ThreadPoolExecutor(1) as pool:
        waited = pool.submit(side.synchronize)
        while control.counters().host_waits == waits:
            time.sleep(0.01)
        assert not waited.done()
        signal.record()
        waited.result(60)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_an_output_thread_can_wait_while_the_main_thread_launches(is_lazy):
    def collect(event, host):
        event.synchronize()
        return host[0].item()

    x, side, results = torch.zeros(1000, device="npu"), npu.Stream(), []
    with control.configured(lazy=is_lazy), ThreadPoolExecutor(2) as pool:
        steps = []  # keeps each step's memory from being reused
        for _ in range(200):
            steps.append(x := x + 1)
            side.wait_stream(npu.current_stream())
            with npu.stream(side):
                host = x.to("cpu", non_blocking=True)
                results.append(pool.submit(collect, side.record_event(), host))
        assert [result.result(60) for result in results] == list(range(1, 201))
