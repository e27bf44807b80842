"""How the runner chooses the fused pass and captures it, with vLLM's real models on the CPU."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.cuda.engine_on_cpu import ENVIRONMENT

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/device does this on the GPU"),
]


@pytest.fixture(scope="module")
def found(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("runner")
    command = [sys.executable, "-m", "tests.cuda.runner_on_cpu", str(folder)]
    subprocess.run(command, env=os.environ | ENVIRONMENT, cwd=pytestconfig.rootpath, check=True)
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3.5", "qwen3.5, ReplaySSM"])
def test_it_agrees_with_the_transformers_backend_and_with_a_native_model(found, family):
    shapes = found[family]["shapes"]
    assert shapes and all(shape["agrees"] and 0 < shape["error"] < 0.02 for shape in shapes)


def test_the_fused_pass_of_a_speculating_hybrid_keeps_the_ring_itself(found):
    # Four steps write the context. Then vLLM's pass runs early and late, and ours never calls it.
    assert found["qwen3.5, ReplaySSM"]["ring_steps"] == 4 + 2


def test_only_the_shape_where_it_is_faster_is_captured_with_it(found):
    # Each shape's trial, early and late, then the warm-up and the capture of the one that won.
    assert found["qwen2"]["fused_tokens"] == [1, 1, 2, 2, 1, 1]
    assert found["qwen2"]["line"].startswith("on for 1 batch shape")
    assert "no gain for 2x1" in found["qwen2"]["line"]


def test_the_trial_leaves_the_real_cache_alone(found):
    assert found["qwen2"]["cache_untouched"]


def test_it_agrees_on_an_fp8_cache(found):
    [shape] = found["fp8 cache"]["shapes"]
    assert shape["agrees"]


@pytest.mark.parametrize(
    "case",
    [
        "qwen3, static",
        "qwen3_moe, None",
        "qwen3_moe, block",
        "qwen3_moe, channel",
        "qwen3.5's drafter, block",
    ],
)
def test_what_it_reads_of_fp8_and_experts_is_the_transformers_model(found, case):
    assert found[case] < (0.01 if "None" in case else 0.06)


def test_a_token_that_parts_the_passes_only_once_is_no_disagreement(found):
    [shape] = found["one unstable token"]["shapes"]
    assert shape["agrees"]


@pytest.mark.parametrize("case", ["wrong positions", "scaled late positions", "one wrong place"])
def test_a_pass_that_disagrees_is_not_used_however_fast(found, case):
    [shape] = found[case]["shapes"]
    assert not shape["agrees"] and not shape["used"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("quantised", "its weights are quantised, but not to FP8"),
        ("switched off", "fused_target is false"),
        ("unreadable", "trying it raised KeyError"),
        ("longrope", "its rotary embedding is a Phi3LongRoPEScaledRotaryEmbedding"),
        (
            "named llama",
            "it runs as Ministral3Model, not as Llama, Mistral, Mixtral, Qwen2, Qwen3 or Qwen3.5",
        ),
    ],
)
def test_the_start_up_line_says_why_it_is_off(found, case, reason):
    assert found[case] == {"line": f"off, because {reason}", "shapes": []}
