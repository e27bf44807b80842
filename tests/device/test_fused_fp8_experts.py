"""Qwen3.5-MoE in FP8 blocks through the fused pass, against a reference with the same rounding."""

from dataclasses import replace

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import hybrid_setup

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]

# DeepGEMM would compile for minutes.
DENSE = hybrid_setup(k=0, max_num_seqs=3, moe_backend="triton", linear_backend="cutlass")
SETUP = replace(
    DENSE,
    recipe=replace(DENSE.recipe, family="qwen3_5_moe_text", fp8="block", recurrent_layers=1),
    at_start=(fused.fused_wherever_it_agrees,),
)


class TestFp8Experts(fused.Fused):
    def test_replies(self, engine):
        engine.check(scenarios.drain_and_refill(engine.max_num_seqs))
        engine.check(scenarios.one_and_four(engine.block_size, visitors=2))
