"""Qwen2 with biases and a window, under an EAGLE drafter, through the fused target pass."""

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]

SETUP = Setup(
    Recipe("qwen2", "eagle", heads=4, kv_heads=2, head_size=64, window=24),
    k=3,
    at_start=(fused.fused_wherever_it_agrees,),
)


class TestFusedTarget(scenarios.Speculation):
    pass


def test_every_shape_agrees_with_vllms_pass(engine):
    shapes = engine.facts["report"]["fused_target"]
    assert shapes and all(shape["used"] for shape in shapes), shapes
    assert f"fused target pass: on for {len(shapes)} batch shapes" in engine.log.read_text()


def test_the_graphs_hold_its_kernels(engine):
    run = engine.check([Ask(prompt(9), 12)], fused.kernels_noted)
    assert "_gate_up_kernel" in run.notes["kernels"]
