"""Qwen3-MoE in bfloat16, with an EAGLE head."""

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SETUP = Setup(
    Recipe("qwen3_moe", "eagle"),
    k=2,
    arguments={"max_num_seqs": 3},
    on_cuda={"moe_backend": "triton"},  # FlashInfer's would compile for minutes
    warm_up=True,
    at_start=(fused.fused_wherever_it_agrees,),
)


class TestExperts(scenarios.Speculation, scenarios.RoundCounts):
    pass


class TestFused(fused.Fused):
    pass
