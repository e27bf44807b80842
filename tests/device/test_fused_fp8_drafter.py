"""Qwen3.5-MoE and its MTP drafter in FP8 blocks, against references with the same rounding."""

from dataclasses import replace

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import hybrid_setup

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]

# DeepGEMM would compile for minutes.
DENSE = hybrid_setup(k=2, auto=True, max_num_seqs=3, moe_backend="triton", linear_backend="cutlass")
SETUP = replace(
    DENSE,
    recipe=replace(DENSE.recipe, family="qwen3_5_moe_text", fp8="block", recurrent_layers=1),
    at_start=(fused.fused_wherever_it_agrees,),
)


class TestFp8Drafter(fused.Fused, fused.FusedDrafts):
    def test_replies_and_drafts(self, engine):
        engine.check(scenarios.drain_and_refill(engine.max_num_seqs))
        engine.check(scenarios.one_and_four(engine.block_size, visitors=2))
