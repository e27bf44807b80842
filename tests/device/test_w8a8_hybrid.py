"""Qwen3.5-MoE from a W8A8 checkpoint, under `method: auto`.

The checkpoint spares its MTP head, so the lean drafter works around that head's experts.
"""

from unittest.mock import patch

import pytest

from tests.device.kit import checks, scenarios
from tests.device.kit.engine import hybrid_experts_setup

pytestmark = pytest.mark.extended
SETUP = hybrid_experts_setup(w8a8=True, auto=True, speculation={"lean_drafter": True}, warm_up=True)


@pytest.fixture(autouse=True)
def rounded_drafter(engine):
    """The reference drafter keeps its weights whole. CUDA's copies have 4 bits, the NPU's 8."""
    with patch.object(checks, "TIE_MARGIN", 1.5 if engine.device.kind == "cuda" else 0.16):
        yield


class TestHybridW8A8(scenarios.Decoding):
    pass


def test_the_lean_drafter_spares_the_routers_and_the_routed_experts(engine):
    (said,) = (line for line in engine.log.read_text().splitlines() if "drafter quantised" in line)
    assert "5 of 8 linear layers and the LM head" in said
    assert "(a router): model.layers.0.mlp.gate, model.layers.0.mlp.shared_expert_gate." in said
    assert "(routed experts): model.layers.0.mlp.experts" in said
