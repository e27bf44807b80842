"""The sides of the built-in suites, on vLLM's real config, cache planner and scheduler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_accel.bench.suites import DEFAULT_LOADS

pytestmark = pytest.mark.extended

SHAPES = sorted({*DEFAULT_LOADS} - {"pair", "widened", "llama-1b", "qwen3-8b"})
SUITES = ["pair", "widened", *SHAPES, "--engine-args=--gdn-prefill-backend triton"]
ROOT = Path(__file__).parents[2]
VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # Qwen's modules need a real Triton, which vLLM keeps only if told that there is no GPU.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}


def run_hollow(plugins, *arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tests.bench.hollow_gpu", *arguments],
        env=os.environ | VARIABLES | {"VLLM_PLUGINS": plugins},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    lines = (line.partition("RESULT ")[2] for line in done.stdout.splitlines())
    return {side["side"]: side for side in map(json.loads, filter(None, lines))}


@pytest.fixture(scope="module")
def sides():
    chosen = "--sides=stock-k7,stock-k7-replayssm,pair/stock-*"
    return run_hollow("", *SUITES, "--depths=7", chosen)


@pytest.mark.parametrize("suite", SHAPES)
def test_cache_holds_serving_traffic_without_preemption(sides, suite):
    expected = [{"load": n, "most": n, "preemptions": 0} for n in DEFAULT_LOADS[suite]]
    assert sides[f"{suite}/stock-k7"]["cells"] == expected
    assert bool(sides[f"{suite}/stock-k7"]["quantization"]) == suite.endswith("fp8")


@pytest.mark.parametrize("suite", ["pair", "widened", *SHAPES])
def test_tuned_stock_has_a_graph_for_each_load(sides, suite):
    side = sides[f"{suite}/stock-k7"]
    assert set(DEFAULT_LOADS[suite]) <= set(side["decode_graphs"])
    assert side["graph_tokens"] >= 8 * max(DEFAULT_LOADS[suite])


def test_vllm_takes_each_kind_of_stock_side(sides):
    assert {f"pair/stock-{name}" for name in ("suffix", "ngram", "adaptive")} <= set(sides)
    assert "qwen3.5-35b-a3b-fp8/stock-k7-replayssm" in sides
    assert sides["pair/stock-default"]["graph_tokens"] == 512
    assert sides["pair/stock-plain"]["graph_tokens"] == 2048


def test_the_plugin_takes_our_sides():
    sides = run_hollow("accel", *SUITES, "--sides=ours-auto,ours-plain,widened/ours-lookup")
    for suite in ("pair", "widened", *SHAPES):
        assert sides[f"{suite}/ours-auto"]["depth"] >= 5
        assert sides[f"{suite}/ours-plain"]["depth"] == 0
