"""Qwen2 with biases and a window, under an EAGLE drafter, through the fused target pass."""

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]

SETUP = Setup(
    Recipe("qwen2", "eagle", heads=4, kv_heads=2, head_size=64, window=24),
    k=3,
    at_start=(fused.fused_wherever_it_agrees,),
)


class TestFusedTarget(scenarios.Speculation):
    pass


class TestFused(fused.Fused):
    pass
