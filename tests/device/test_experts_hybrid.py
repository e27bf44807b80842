"""Qwen3.5-MoE as it is published: routed and shared experts, in the target and its MTP head."""

from tests.device.kit import scenarios
from tests.device.kit.engine import hybrid_experts_setup

SETUP = hybrid_experts_setup()


class TestHybridExperts(scenarios.Speculation, scenarios.RoundCounts):
    pass
