"""The stock sides of the built-in suites, on vLLM's real config, cache planner and scheduler."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_accel.bench.suites import DEFAULT_LOADS, SERVING_LOADS

pytestmark = pytest.mark.extended

ROOT = Path(__file__).parents[2]
VARIABLES = {
    "VLLM_PLUGINS": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # Qwen's modules need a real Triton, which vLLM keeps only if told that there is no GPU.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}


def run_hollow(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tests.bench.hollow_gpu", *arguments],
        env=os.environ | VARIABLES,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    lines = (line.partition("RESULT ")[2] for line in done.stdout.splitlines())
    return {side["side"]: side for side in map(json.loads, filter(None, lines))}


@pytest.fixture(scope="module")
def sides():
    suites = ["pair", "llama-8b", "qwen3.5-9b", "--depths=7", "--sides=stock-[pdk]*", "--steady"]
    return run_hollow(*suites, "--engine-args=qwen3.5-9b=--gdn-prefill-backend triton")


def test_cache_holds_serving_traffic_without_preemption():
    suites = ["llama-8b", "qwen3-8b-dspark", "qwen3-8b-dflash"]
    sides = run_hollow("pair", *suites, "--depths=7", "--sides=stock-k7,pair/stock-[sna]*")
    assert {f"pair/stock-{name}" for name in ("suffix", "ngram", "adaptive")} <= set(sides)
    for suite in suites:
        expected = [{"load": n, "most": n, "preemptions": 0} for n in SERVING_LOADS[suite]]
        assert sides[f"{suite}/stock-k7"]["cells"] == expected


@pytest.mark.parametrize("suite", ["pair", "llama-8b", "qwen3.5-9b"])
def test_tuned_stock_has_a_graph_for_each_load(sides, suite):
    side = sides[f"{suite}/stock-k7"]
    assert set(DEFAULT_LOADS[suite]) <= set(side["decode_graphs"])
    assert side["graph_tokens"] >= 8 * max(DEFAULT_LOADS[suite])


def test_stock_keeps_its_prefill_graphs_on_the_pair(sides):
    """Tuned stock has graphs up to the longest prompt that this suite's one request can have."""
    reach = {name: side["graph_tokens"] for name, side in sides.items() if "pair" in name}
    assert reach == {"pair/stock-default": 512, "pair/stock-plain": 1024, "pair/stock-k7": 1024}


@pytest.mark.parametrize("suite", ["llama-8b", "qwen3.5-9b"])
@pytest.mark.parametrize(("name", "length"), [("plain", 1), ("default", 2.79), ("k7", 3.54)])
def test_cache_holds_every_load_at_like_contexts(sides, suite, name, length):
    side = sides[f"{suite}/stock-{name}"]
    assert [cell["load"] for cell in side["cells"]] == list(DEFAULT_LOADS[suite])
    for cell in side["cells"]:
        assert cell["held"] and cell["rounds"] > 40
        assert list(cell["depths"]) == [str(side["depth"])]
        assert cell["context"] == pytest.approx(197, abs=12)
    assert side["cells"][-1]["acceptance"] == pytest.approx(length, rel=0.05)
