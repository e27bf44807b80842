"""Triton kernels as tasks on a stream."""

import json

import pytest
import torch
import triton
import triton.language as tl

from vllm_accel.simulator import triton_speedups
from vllm_accel.simulator.errors import SimulatorError
from vllm_accel.simulator.tensors import alias


@triton.jit
def accumulate(x, scale, blocks, BLOCK: tl.constexpr, VIA: tl.constexpr = tl.float32):
    for block in range(blocks):
        # A loop variable and a float argument are tensors, as they are when compiled.
        offsets = (tl.program_id(0) * blocks + block.to(tl.int64)) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + offsets, tl.load(x + offsets) + (offsets * scale.to(VIA)))


@triton.jit
def in_bf16(wide, narrow, results, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    x, y = tl.load(wide + offsets).to(tl.bfloat16), tl.load(narrow + offsets)
    tl.store(results + offsets, tl.where(x < y, x * y, -x))
    tl.store(results + BLOCK, tl.sum(y))


@triton.jit
def draw(results, seed, start):
    offsets = tl.arange(0, 64)
    tl.store(results + offsets, tl.rand(seed, start + offsets))
    tl.store(results + 64, tl.rand(seed, start))


@pytest.mark.parametrize(("seed", "start"), [(0, 0), (-(2**40) - 3, 2**35 + 1)])
def test_the_fast_philox_draws_what_tritons_own_does(monkeypatch, seed, start):
    results = torch.empty(2, 65, device="npu")
    draw[(1,)](results[0], seed, start)
    torch.npu.synchronize()
    monkeypatch.setattr(tl.random, "philox_impl", triton_speedups.stock_philox)
    draw[(1,)](results[1], seed, start)
    assert torch.equal(*results)


@triton.jit
def extremes(rows, results):
    row = tl.load(rows + tl.program_id(0) * 4 + tl.arange(0, 4))
    results += tl.program_id(0) * 3
    tl.store(results, tl.argmax(row, 0))
    tl.store(results + 1, tl.argmin(row, 0))
    tl.store(results + 2, tl.max(row))


def test_extremes_skip_nan_take_the_first_of_a_tie_and_survive_a_row_of_nan():
    rows = torch.tensor([[torch.nan, 5, 5, 2], [torch.nan] * 4]).npu()
    results = torch.empty(2, 3, device="npu")
    extremes[(2,)](rows, results)
    assert results.cpu().nan_to_num(-1).tolist() == [[1, 3, 5], [0, 0, -1]]


def test_a_kernel_is_queued_captured_and_replayed(lazy):
    x = torch.zeros(8).npu()
    accumulate[lambda meta: (4 // meta["BLOCK"],)](x, 1.0, 2, BLOCK=2, num_warps=4)
    assert not alias(x).any()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        accumulate[(2,)](x, 0.5, 2, BLOCK=2)
    graph.replay()
    graph.replay()
    assert x.tolist() == [2 * index for index in range(8)]


def test_bf16_rounds_and_computes_as_torch_does():
    torch.manual_seed(0)
    wide, narrow = torch.randn(256), torch.randn(256).bfloat16()
    wide[:4] = torch.tensor([torch.nan, -torch.inf, 1 + 2**-8, 1 + 3 * 2**-8])  # two are ties
    results = torch.empty(257, dtype=torch.bfloat16, device="npu")
    in_bf16[(1,)](wide.npu(), narrow.npu(), results, BLOCK=256)
    x = wide.bfloat16()
    expected = torch.cat([torch.where(x < narrow, x * narrow, -x), narrow.sum()[None]])
    torch.testing.assert_close(results.cpu(), expected, atol=0, rtol=0, equal_nan=True)


def test_a_grid_is_limited_unless_triton_ascend_is_told_to_loop(monkeypatch):
    x, graph = torch.zeros(1, device="npu"), torch.npu.NPUGraph()
    monkeypatch.delenv("TRITON_ALL_BLOCKS_PARALLEL", raising=False)
    with torch.npu.graph(graph):  # so that the programs need not run
        accumulate[(65535,)](x, 1.0, 0, BLOCK=1)
        with pytest.raises(SimulatorError, match="at most 65535 programs"):
            accumulate[(256, 256)](x, 1.0, 0, BLOCK=1)
        monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", "1")
        accumulate[(256, 256)](x, 1.0, 0, BLOCK=1)


@pytest.mark.parametrize(
    ("device", "dtype", "via", "message"),
    [
        ("cpu", torch.float32, tl.float32, "`x` is on the host"),
        ("npu", torch.float64, tl.float32, "float64"),
        ("npu", torch.float32, tl.float64, "fp64"),
    ],
)
def test_host_memory_and_fp64_are_refused(device, dtype, via, message):
    with pytest.raises(RuntimeError, match=message):
        accumulate[(1,)](torch.empty(1, dtype=dtype, device=device), 1.0, 1, BLOCK=1, VIA=via)
        torch.npu.synchronize()


def test_each_distinct_signature_is_logged_once(monkeypatch, tmp_path):
    log = tmp_path / "launches.jsonl"
    monkeypatch.setenv("VLLM_ACCEL_SIM_TRITON_LOG", str(log))
    x = torch.zeros(8, device="npu")
    for scale, block in [(1.0, 2), (2.0, 2), (1.0, 4)]:
        accumulate[(1,)](x, scale, 2, BLOCK=block, num_warps=1)
    first, second = map(json.loads, log.read_text().splitlines())
    assert first == {
        "version": 1,
        "module": __name__,
        "name": "accumulate",
        "args": {
            "x": ["ptr", "torch.float32"],
            "scale": ["scalar", "fp32"],
            "blocks": ["scalar", "i32"],
            "BLOCK": ["const", 2],
            "VIA": ["const", {"dtype": "fp32"}],
        },
        "options": {"num_warps": 1},
    }
    assert second["args"]["BLOCK"] == ["const", 4]


def test_the_compile_hook_hears_of_each_variant_once(monkeypatch):
    @triton.jit(do_not_specialize=["loose"])
    def fill(x, count, loose):
        tl.store(x, count + loose)

    heard, x = [], torch.zeros(8, dtype=torch.int32, device="npu")
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: heard.append(1))
    for arguments, compiles in (
        ((x, 3, 3), True),
        ((x[4:], 5, 16), False),
        ((x, 3, 1), False),
        ((x, 1, 3), True),
        ((x, 16, 3), True),
        ((x, 32, 3), False),
        ((x[1:], 3, 3), True),
    ):
        heard.clear()
        fill[(1,)](*arguments)
        assert bool(heard) == compiles, arguments[1:]


@triton.jit
def shift(results, words):
    offsets = tl.arange(0, 2)
    tl.store(results + offsets, tl.load(words + offsets).to(tl.uint32) >> 28)
    tl.store(results + 2, tl.load(words).to(tl.uint32) >> 28)


def test_an_unsigned_vector_shifts_as_if_signed_and_a_scalar_does_not():
    results = torch.empty(3, dtype=torch.int64, device="npu")
    shift[(1,)](results, torch.tensor([0x9000_0000, 0x7000_0000]).npu())
    assert results.tolist() == [0xFFFF_FFF9, 7, 9]
