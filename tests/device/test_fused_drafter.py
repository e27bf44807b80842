"""Qwen3.5-MoE as it is published, whose MTP drafter also runs in the fused pass."""

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import hybrid_experts_setup

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]
SETUP = hybrid_experts_setup(auto=True, at_start=(fused.fused_wherever_it_agrees,))


class TestFusedDrafter(scenarios.Speculation):
    pass


class TestFused(fused.Fused, fused.FusedDrafts):
    pass
