"""Qwen3.5-MoE as it is published: routed and shared experts, in the target and its MTP head."""

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import hybrid_experts_setup

pytestmark = pytest.mark.extended
SETUP = hybrid_experts_setup(at_start=(fused.fused_wherever_it_agrees,))


class TestHybridExperts(scenarios.Speculation, scenarios.RoundCounts):
    pass


class TestFused(fused.Fused):
    pass
