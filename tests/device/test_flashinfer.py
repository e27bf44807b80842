"""FlashInfer attention, with a drafter whose head counts are not the target's."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.device.kit import scenarios
from tests.device.kit.checks import MANAGERS, PIECEWISE
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [
    pytest.mark.only_on("cuda"),
    pytest.mark.skipif(find_spec("flashinfer") is None, reason="FlashInfer is not installed"),
]
SETUP = Setup(
    Recipe("llama", "eagle", heads=24, kv_heads=8, hidden_size=240, draft_heads=40),
    k=3,
    arguments={"max_num_seqs": 3, "attention_backend": "FLASHINFER"},
    steady=MANAGERS,  # its metadata is planned on the host, so it has no round graph
    profile_memory=True,
)


@pytest.fixture(scope="module", autouse=True)
def full_graphs(engine):
    """Without its TensorRT-LLM kernels, which it downloads, FlashInfer verifies piecewise only."""
    downgraded = "not supported with spec-decode" in engine.log.read_text(errors="replace")
    if downgraded:
        engine.setup = replace(SETUP, steady=PIECEWISE | {"draft_decode": "eager"})
    return not downgraded


class TestFlashInfer(scenarios.Speculation):
    pass


class TestFullGraphs(scenarios.OtherHeadCounts):
    @pytest.fixture(autouse=True)
    def needs_full_graphs(self, full_graphs):
        if not full_graphs:
            pytest.skip("FlashInfer has no full graphs for speculation on this host")


def test_steps_are_counted_with_the_reason_for_having_no_round_graph(engine, full_graphs):
    run = engine.check([Ask(prompt(4), 8)])
    reason = (
        "attention backend FLASHINFER" if full_graphs else "no full decode graphs for the target"
    )
    assert run.fallbacks == {reason: len(run.steps)}
