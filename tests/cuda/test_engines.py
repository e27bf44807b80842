"""Whole replies and drafts of CUDA engines on the CPU: under FlashInfer, and with fused drafts."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.cuda.engine_on_cpu import Card, EngineOnCpu
from tests.device.kit import checks, conditions, fused, trees
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/device does this on the GPU"),
]

ADA, HOPPER, B200, RTX_5090 = Card((8, 9)), Card((9, 0)), Card((10, 0)), Card((12, 0))
# With two KV heads, the cache's two stride orders differ. A B200 has heads outermost.
SHAPE = {"heads": 4, "kv_heads": 2, "head_size": 64, "hidden_size": 64}
FLASHINFER = {"attention_backend": "FLASHINFER"}
SPLIT = {"block_size": 48}  # FlashInfer takes each as three blocks of 16.
NODES = 5
TREES = Setup(Recipe("qwen3", "eagle", **SHAPE), k=2, auto=True, speculation={"tree_nodes": NODES})
# The first crosses a block's edge as it decodes.
ASKS = [Ask(prompt(41), 20), Ask(prompt(11), 16, start=2)]


@pytest.fixture
def started(request, tmp_path):
    def start(setup, card, kernels):
        engine = EngineOnCpu(setup, card, tmp_path)
        request.addfinalizer(engine.stop)
        engine.start()
        assert f"decode_backend={kernels}" in engine.log.read_text()
        return engine

    return start


def check_fused(engine):
    fused.Fused().test_every_shape_agrees_with_vllms_pass(engine)


def check_trees(engine, **how):
    run = trees.check(engine, ASKS, partial(trees.scripted_choices, (*[NODES] * 4, 2)), **how)
    assert all(run.notes["trees"][index] for index in range(len(ASKS)))


def test_trtllm_gen_keeps_the_fused_pass_and_trees(started):
    engine = started(replace(TREES, arguments=SPLIT), B200, "trtllm-gen")
    check_fused(engine)
    check_trees(engine)


def test_xqa_keeps_trees_in_vllms_pass(started):
    unfused = {"additional_config": {"vllm_accel": {"fused_target": False}}}
    check_trees(started(replace(TREES, arguments=FLASHINFER | SPLIT | unfused), HOPPER, "xqa"))


def test_the_native_kernels_keep_only_the_fused_pass(started):
    setup = replace(TREES, arguments=FLASHINFER | SPLIT, steady=checks.MANAGERS)
    engine = started(setup, ADA, "flashinfer-native")
    assert "not supported with attention backend FLASHINFER" in engine.log.read_text()
    check_fused(engine)
    assert set(engine.check(ASKS).fallbacks) == {"attention backend FLASHINFER"}


def test_from_hopper_on_they_have_graphs_only_with_no_drafter(started):
    setup = Setup(Recipe("qwen3", **SHAPE), steady=checks.MANAGERS)
    engine = started(setup, B200._replace(has_cubins=False), "flashinfer-native")
    check_fused(engine)
    engine.check(ASKS)


def unlike_scales(host):
    """Powers of two, so that the cache rounds as the reference's does."""
    from vllm.model_executor.layers.attention import Attention

    stock = Attention.process_weights_after_loading

    def process(layer, *args):
        stock(layer, *args)
        for name, scale in (("q", 0.5), ("k", 0.25), ("v", 0.125)):
            getattr(layer, f"_{name}_scale").fill_(scale)
            setattr(layer, f"_{name}_scale_float", scale)

    return patch.object(Attention, "process_weights_after_loading", process)


def test_an_fp8_cache_with_scales(started):
    setup = replace(
        TREES,
        recipe=Recipe("qwen3", fp8_cache=True, **SHAPE),
        arguments={"kv_cache_dtype": "fp8"},
        speculation=TREES.speculation | {"successors": False},
        at_start=(unlike_scales,),
    )
    engine = started(setup, RTX_5090, "xqa")
    check_fused(engine)
    check_trees(engine, judge_nodes=False)


@contextmanager
def fused_drafts_noted(host):
    drafter = host.runner.speculator.fused
    with patch.object(drafter, "forward", wraps=drafter.forward) as forward:
        yield
    host.notes["query_lens"] = {call.args[0] for call in forward.call_args_list}


MTP = Setup(
    Recipe(
        "qwen3_5_text",
        "mtp",
        **SHAPE | {"head_size": 256, "heads": 2, "kv_heads": 1},
        recurrent_layers=1,
        recurrent_heads=(1, 2),
        recurrent_head_size=32,
    ),
    k=2,
    auto=True,
    arguments=SPLIT | {"gdn_prefill_backend": "triton"},
)


def test_qwen3_5_drafts_in_the_fused_pass(started):
    recipe = replace(MTP.recipe, family="qwen3_5_moe_text")
    setup = replace(MTP, recipe=recipe, arguments=MTP.arguments | {"moe_backend": "triton"})
    engine = started(setup, B200, "trtllm-gen")
    check_fused(engine)
    fused.FusedDrafts().test_every_shape_of_the_drafter_agrees_with_vllms_pass(engine)
    depths = partial(conditions.scripted_depths, [2, 2, 2, 0, 1, 1])
    assert engine.check(ASKS, depths, fused_drafts_noted).notes["query_lens"] == {1, 2, 3}


@contextmanager
def timed_layers_noted(host):
    """At start-up: note how vLLM's side of each timing of the drafter multiplies."""
    from vllm_accel.backends import timing
    from vllm_accel.drafters.lean.layers import LeanLinearMethod

    def time_from_graphs(stock, _fused):
        with patch.object(LeanLinearMethod, "apply", autospec=True, side_effect=apply) as lean:
            stock()
        host.notes.setdefault("lean_layers", []).append(lean.call_count)
        return 1, 2

    apply = LeanLinearMethod.apply
    with patch.object(timing, "time_from_graphs", time_from_graphs):
        yield


def test_it_is_judged_by_the_original_weights_and_timed_against_the_lean_ones(started):
    setup = replace(MTP, speculation={"lean_drafter": True}, at_start=(timed_layers_noted,))
    engine = started(setup, B200, "trtllm-gen")
    shapes = engine.facts["report"]["fused_drafter"]
    assert shapes and all(s["agrees"] and s["error"] < 0.02 and not s["used"] for s in shapes)
    assert engine.facts["lean_layers"][-1] == 5  # the input projection and the layer's four
    assert "fused draft pass: off; no gain for" in engine.log.read_text()
