"""Whole replies and drafts under each of FlashInfer's three kinds of decode kernel, on the CPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.cuda.engine_on_cpu import Card, EngineOnCpu
from tests.device.kit import checks, fused, trees
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(torch.cuda.is_available(), reason="tests/device does this on the GPU"),
]

# With two KV heads, the cache's two stride orders differ.
RECIPE = Recipe("qwen3", "eagle", heads=4, kv_heads=2, head_size=64, hidden_size=64)
FLASHINFER = {"attention_backend": "FLASHINFER"}
# Its kernels take no blocks of 48, so each is three of 16.
SPLIT = FLASHINFER | {"block_size": 48}
NODES = 5
TREES = Setup(RECIPE, k=2, auto=True, speculation={"tree_nodes": NODES})
UNFUSED = {"additional_config": {"vllm_accel": {"fused_target": False}}}
ASKS = [Ask(prompt(43), 12), Ask(prompt(11), 8, start=2)]


@pytest.fixture
def started(request, tmp_path):
    def start(setup, card):
        engine = EngineOnCpu(setup, card, tmp_path)
        request.addfinalizer(engine.stop)
        engine.start()
        assert engine.facts["attention"] == {"FLASHINFER"}
        return engine

    return start


def check_trees(engine):
    run = trees.check(engine, ASKS, partial(trees.scripted_choices, (NODES, NODES, 2)))
    assert all(run.notes["trees"][index] for index in range(len(ASKS)))


def test_blackwell_keeps_the_fused_pass_and_trees(started):
    engine = started(replace(TREES, arguments={"block_size": 48}), Card((10, 0)))
    assert "decode_backend=trtllm-gen" in engine.log.read_text()
    fused.Fused().test_every_shape_agrees_with_vllms_pass(engine)
    check_trees(engine)


def test_hopper_keeps_the_fast_path_and_trees_with_xqa(started):
    engine = started(replace(TREES, arguments=SPLIT | UNFUSED), Card((9, 0)))
    assert "decode_backend=xqa" in engine.log.read_text()
    check_trees(engine)


def test_the_native_kernels_keep_only_the_fused_pass(started):
    setup = replace(TREES, arguments=FLASHINFER, steady=checks.MANAGERS)
    engine = started(setup, Card((8, 9)))
    assert "not supported with attention backend FLASHINFER" in engine.log.read_text()
    fused.Fused().test_every_shape_agrees_with_vllms_pass(engine)
    assert set(engine.check(ASKS).fallbacks) == {"attention backend FLASHINFER"}
