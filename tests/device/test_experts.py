"""Qwen3-MoE in bfloat16, with an EAGLE head."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SETUP = Setup(Recipe("qwen3_moe", "eagle"), k=2, arguments={"max_num_seqs": 3})


class TestExperts(scenarios.Speculation, scenarios.RoundCounts):
    pass
