"""Qwen3.5-MoE as it is published: routed and shared experts, in the target and its MTP head."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import hybrid_experts_setup

pytestmark = pytest.mark.extended
SETUP = hybrid_experts_setup()


class TestHybridExperts(scenarios.Speculation, scenarios.RoundCounts):
    pass
