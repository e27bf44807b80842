"""Qwen3.5-MoE from a W8A8 checkpoint, under `method: auto`.

The checkpoint spares its MTP head, so the lean drafter works around that head's experts.
"""

from dataclasses import replace

import pytest

from tests.device.kit import fused, rank_lean, scenarios
from tests.device.kit.engine import hybrid_experts_setup

pytestmark = pytest.mark.extended
WHOLE = hybrid_experts_setup(w8a8=True, auto=True, speculation={"lean_drafter": True}, warm_up=True)
# A wider pass would take the layers' original weights, which the reference does not.
SETUP = replace(
    WHOLE,
    arguments=WHOLE.arguments | {"max_num_batched_tokens": 32},
    at_start=(fused.unfused_drafter,),
)


@pytest.fixture(autouse=True)
def rounded_drafter(engine):
    with rank_lean.judged_as_lean(engine):
        yield


class TestHybridW8A8(scenarios.Decoding):
    pass


def test_the_lean_drafter_spares_the_routers_and_the_routed_experts(engine):
    (said,) = (line for line in engine.log.read_text().splitlines() if "drafter quantised" in line)
    assert "5 of 8 linear layers and the LM head" in said
    assert "(a router): model.layers.0.mlp.gate, model.layers.0.mlp.shared_expert_gate." in said
    assert "(routed experts): model.layers.0.mlp.experts" in said
