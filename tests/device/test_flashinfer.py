"""FlashInfer attention, with a drafter whose head counts are not the target's."""

from importlib.util import find_spec

import pytest

from tests.device.kit import scenarios
from tests.device.kit.checks import MANAGERS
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


class TestFlashInfer(scenarios.Speculation, scenarios.OtherHeadCounts):
    pass


def test_steps_are_counted_with_the_reason_for_having_no_round_graph(engine):
    run = engine.check([Ask(prompt(4), 8)])
    assert run.fallbacks == {"attention backend FLASHINFER": len(run.steps)}
