"""The whole command, with real processes and sockets around a fake vLLM."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.bench.fake_device import is_running, read_notes
from vllm_accel.bench.process import cause_in
from vllm_accel.bench.results import read_runs

HERE = Path(__file__).parent


@pytest.fixture
def bench(tmp_path, tiny):
    notes, output = tmp_path / "notes", tmp_path / "out"
    prompts = tmp_path / "prompts.jsonl"
    lines = [{"prompt": f"{c} {i}", "category": c} for c in ("code", "chat") for i in range(2)]
    prompts.write_text("\n".join(map(json.dumps, lines)))
    started = []

    def start(*arguments, faults=None):
        if "pair" in arguments:
            arguments += (f"--model={tiny}", f"--drafter={tiny}-eagle3", f"--prompts={prompts}")
        env = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, (HERE / "fake_vllm", HERE.parents[1]))),
            "VLLM_CACHE_ROOT": str(tmp_path / "cache"),
            "FAKE_NOTES": str(notes),
            "FAKE_FAULTS": json.dumps(faults or {}),
        }
        command = [sys.executable, HERE / "fake_device.py", *arguments, "-o", output]
        # A background job inherits an ignored SIGINT, and Python would leave it ignored.
        reset = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        started.append(
            subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL, preexec_fn=reset)
        )
        return started[-1]

    def survivors():
        return [pid for _, pids in read_notes(notes, "pids") for pid in pids if is_running(pid)]

    def sides():
        (run,) = read_runs([output / "results.json"])
        return {side.name: side for side in run.suites[0].sides}

    yield SimpleNamespace(start=start, sides=sides, survivors=survivors, notes=notes, output=output)
    for process in started:
        process.kill()
        process.wait()


def test_suites_start_together_warm_up_at_each_load_and_then_take_turns(bench, monkeypatch):
    monkeypatch.setenv("FAKE_PLOT", "1")
    flags = ["--sides=llama-1b/*-k3,pair/ours-k5", "--loads=1,4", "--requests=1", "--steady"]
    assert bench.start("llama-1b", "pair", *flags, "--max-engines=3").wait() == 0
    ours, stock = bench.sides()["ours-k3"], bench.sides()["stock-k3"]
    assert [(cell.workload, cell.load) for cell in ours.cells] == [("steady", 1), ("steady", 4)]
    assert (ours.memory_gib, stock.memory_gib) == (5.5, 5)
    assert ours.environment["VLLM_CACHE_ROOT"] != stock.environment["VLLM_CACHE_ROOT"]

    kinds = [json.loads(line)[1] for line in bench.notes.read_text().splitlines()]
    assert kinds[: kinds.index("request")].count("up") == 3
    requests = read_notes(bench.notes, "request")
    # Four requests warm load 1 up and six load 4. Only a warm-up has replies this short.
    assert Counter(name for name, _ in requests[:30]) == {"-3": 10, "accel-3": 10, "accel-5": 10}
    assert (
        max(body["max_tokens"] for _, body in requests[:30]) <= 64 < requests[30][1]["max_tokens"]
    )
    shape = [body for name, body in requests if name == "-3"]
    assert {(len(body["prompt"]), body["temperature"]) for body in shape} == {(128, 0)}
    assert "3.5 µs to launch a kernel" in (bench.output / "results.md").read_text()
    assert (bench.output / "results.png").read_bytes().startswith(b"\x89PNG")
    assert not bench.survivors()


def test_starting_engines_are_paused_while_one_times_itself_even_if_it_dies(bench):
    faults = {"-3": "slow", "accel-3": "time", "accel-5": "die-timing"}
    flags = ["--sides=*-k3,ours-k5", "--loads=1", "--requests=1", "--max-engines=3"]
    assert bench.start("llama-1b", *flags, faults=faults).wait() == 1
    stopped = ["stopped", "stopped"]
    assert dict(read_notes(bench.notes, "timed")) == {"accel-3": stopped, "accel-5": stopped}
    sides = bench.sides()
    assert sides["stock-k3"].cells and sides["ours-k3"].cells and sides["ours-k5"].error
    assert not bench.survivors()


@pytest.mark.extended
def test_failed_engines_cost_only_their_own_cells(bench):
    faults = {"accel-5": "crash", "-5": "hang"}
    flags = ["--sides=*-k5,stock-k7", "--max-engines=4", "--start-timeout=20", "--requests=1"]
    assert bench.start("llama-1b", *flags, faults=faults).wait() == 1
    sides = bench.sides()
    assert sides["ours-k5"].error.endswith("torch.OutOfMemoryError: CUDA out of memory")
    assert sides["stock-k5"].error == "It did not start within 20 s"
    assert sides["stock-k7"].error is None and len(sides["stock-k7"].cells) == 2
    assert "out of memory" in (bench.output / "logs" / sides["ours-k5"].log).read_text()
    assert not bench.survivors()


def test_experts_are_counted_after_all_timing_and_a_failed_count_costs_no_cell(bench):
    flags = ["--sides=*-k3", "--depths=3", "--loads=1,2", "--requests=1", "--max-engines=2"]
    assert bench.start("qwen3-30b-a3b-fp8", *flags, faults={"-3": "no-count"}).wait() == 0
    ours, stock = bench.sides()["ours-k3"], bench.sides()["stock-k3"]
    assert (ours.memory_gib, stock.memory_gib) == (5.5, 5) and len(stock.cells) == 2
    notes = [json.loads(line) for line in bench.notes.read_text().splitlines()]
    later = notes[[kind for _, kind, _ in notes].index("call") :]
    # One batch for each load, and no timed request, whose replies are longer.
    assert [body["max_tokens"] for _, kind, body in later if kind == "request"] == [33, 34, 34]
    table = (bench.output / "results.md").read_text()
    assert table.count("19.5 by 4.0 tokens") == 2
    assert "experts of stock-k3 could not be counted" in table and "no supported MoE" in table


def test_an_engine_that_stalls_is_given_up(bench):
    flags = ["--sides=ours-k3", "--workloads=penalty", "--timeout=2"]
    assert bench.start("llama-1b", *flags, faults={"accel-3": "stall"}).wait() == 1
    assert "did not answer within 2 s" in bench.sides()["ours-k3"].error


def test_acceptance_is_counted_by_category_for_measured_prompts_only(bench):
    flags = ["--sides=*-k3", "--loads=1", "--requests=2", "--turns=2", "--steady"]
    assert bench.start("pair", *flags, "--max-engines=2").wait() == 0
    ours = bench.sides()["ours-k3"]
    (cell,) = ours.cells
    assert cell.acceptance_by_category == {"code": 2, "chat": 1} and cell.acceptance == 1.5
    replies = sorted((reply.line, reply.tokens, reply.gap) for reply in ours.replies)
    assert replies == [(line, 3, 0) for line in (1, 2, 3, 4)]
    requests = read_notes(bench.notes, "request")
    order = [name for name, body in requests if "lap" in body["cache_salt"]]
    assert order == ["-3"] * 2 + ["accel-3"] * 4 + ["-3"] * 2
    assert "Acceptance in" in (bench.output / "results.md").read_text()


def test_wrong_text_fails_the_command(bench):
    flags = ["--sides=ours-k3", "--loads=1", "--requests=4"]
    assert bench.start("pair", *flags, faults={"accel-3": "wrong"}).wait() == 1
    assert "0 of 4" in (table := (bench.output / "results.md").read_text())
    assert "ours-k3 differs from the fp32 target" in table


def test_one_set_of_engines_serves_every_workload_with_the_same_fresh_requests(bench):
    flags = ["--sides=*-k3", "--workloads=sampled@1,json@2", "--requests=1", "--json-share=0.5"]
    new = [
        "--new-side",
        "ours-k2",
        "ours-k3",
        '{"speculative-config": {"num_speculative_tokens": 2}}',
    ]
    assert bench.start("pair", *flags, *new, "--max-engines=3", "--turns=2").wait() == 0
    sides = bench.sides()
    assert len(read_notes(bench.notes, "pids")) == 3 and sides["ours-k2"].base == "ours-k3"
    requests = read_notes(bench.notes, "request")
    stock, ours, other = (
        sorted(json.dumps(b) for name, b in requests if name == side and "lap" in b["cache_salt"])
        for side in ("-3", "accel-3", "accel-2")
    )
    assert stock == ours == other and len(ours) == 6
    plain, schema = sides["ours-k3"].cells
    assert (plain.requests, plain.tokens, plain.acceptance) == (2, 6, 1.5)
    assert (plain.round_share, plain.fast_path_share, plain.depths) == (0.8, 1, {3: 8})
    assert (schema.requests, schema.schema_replies, schema.schema_errors) == (4, 2, [])
    assert not plain.repeated_prompts and schema.repeated_prompts
    assert len(sides["ours-k3"].replies) == 4
    assert "Prompts repeat from json at load 2" in (bench.output / "results.md").read_text()
    assert not bench.survivors()


def test_a_refusal_costs_one_cell_and_a_crash_one_engine(bench):
    faults = {"-3": "no-logprobs", "accel-3": "refuse", "-5": "die", "accel-5": "bad-json"}
    flags = ["--sides=*-k[35]", "--workloads=logprobs,json", "--loads=1", "--requests=2"]
    assert bench.start("pair", *flags, "--max-engines=4", faults=faults).wait() == 1
    sides = bench.sides()
    assert "logprobs are off" in sides["stock-k3"].cell_errors["logprobs at load 1"]
    assert [cell.workload for cell in sides["stock-k3"].cells] == ["json"]
    error = sides["ours-k3"].cell_errors["logprobs at load 1"]
    assert "line 1" in error and "too long" in error
    assert sides["stock-k5"].error.endswith("RuntimeError: CUDA error")
    assert len(sides["ours-k5"].cell(1, "json").schema_errors) == 2
    assert "ours-k5 broke the schema" in (bench.output / "results.md").read_text()


def test_a_brief_side_runs_the_first_workload_only(bench):
    flags = ["--sides=*-k3", "--workloads=greedy,penalty", "--loads=1", "--brief=stock-*"]
    assert bench.start("llama-1b", *flags, "--requests=1", "--max-engines=2").wait() == 0
    found = {name: [cell.workload for cell in s.cells] for name, s in bench.sides().items()}
    assert found == {"stock-k3": ["greedy"], "ours-k3": ["greedy", "penalty"]}
    assert "not been measured" not in (bench.output / "results.md").read_text()


def test_cells_after_the_time_limit_are_left_out(bench):
    assert bench.start("llama-1b", "--sides=ours-k3", "--time-limit=0.05").wait() == 0
    assert not bench.sides()["ours-k3"].cells
    assert "not been measured in every cell" in (bench.output / "results.md").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_leaves_earlier_waves_and_no_process(bench, number):
    flags = ["--sides=ours-k3,ours-plain", "--max-engines=1", "--requests=1"]
    process = bench.start("llama-1b", *flags, faults={"accel-0": "hang"})
    deadline = time.monotonic() + 120
    while len(read_notes(bench.notes, "pids")) < 2:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.1)
    process.send_signal(number)
    assert process.wait(timeout=60) == (-number if number == signal.SIGKILL else 128 + number)
    deadline = time.monotonic() + 30
    while bench.survivors() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not bench.survivors()
    sides = bench.sides()
    assert len(sides["ours-k3"].cells) == 2 and sides["ours-plain"].error is None


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            "usage: vllm [-h]\nvllm: error: unrecognized arguments: --x",
            "unrecognized arguments: --x",
        ),
        (
            "(APIServer pid=1) pydantic_core.ValidationError: 1 validation error for VllmConfig\n"
            "(APIServer pid=1)   Value error, k is too large [type=value_error, input_value=1]",
            "k is too large",
        ),
        (
            "OSError: libavutil.so\n\x1b[0;36m(EngineCore pid=2)\x1b[0m ERROR [core.py:9] "
            "AssertionError\nValueError: cleaning up",
            "AssertionError",
        ),
        ("INFO all is well", None),
    ],
)
def test_cause_in_log(log, cause):
    assert cause_in(log) == cause
