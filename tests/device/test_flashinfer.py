"""FlashInfer attention, with a drafter whose head counts are not the target's."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.device.kit import scenarios
from tests.device.kit.checks import MANAGERS, PIECEWISE, ROUND
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [
    pytest.mark.only_on("cuda"),
    pytest.mark.skipif(find_spec("flashinfer") is None, reason="FlashInfer is not installed"),
]
PIECES = PIECEWISE | {"draft_decode": "eager"}
SETUP = Setup(
    Recipe("llama", "eagle", heads=24, kv_heads=8, hidden_size=240, draft_heads=40),
    k=3,
    arguments={"max_num_seqs": 3, "attention_backend": "FLASHINFER"},
    profile_memory=True,
)


class ENGINE(Engine):
    """What to expect follows from the card and its kernels, and is settled before the start."""

    def __init__(self, setup, *rest):
        from vllm.platforms import current_platform as card
        from vllm.utils.flashinfer import supports_trtllm_attention

        has_trtllm = supports_trtllm_attention()  # FlashInfer downloads those kernels
        if has_trtllm:
            steady, self.reason = ROUND, None  # trtllm-gen and XQA read lengths on the device
        elif not card.has_device_capability(90):
            steady, self.reason = MANAGERS, "attention backend FLASHINFER"
        else:  # From Hopper on, its own decode kernel takes one token a request.
            steady, self.reason = PIECES, "no full decode graphs for the target"
        super().__init__(replace(setup, steady=steady), *rest)


class TestFullGraphs(scenarios.Speculation, scenarios.OtherHeadCounts):
    @pytest.fixture(autouse=True)
    def applies(self, engine):
        if engine.setup.steady == PIECES:
            pytest.skip("FlashInfer has no full graphs for speculation on this host")


class TestPiecewise(scenarios.Decoding):
    @pytest.fixture(autouse=True)
    def applies(self, engine):
        if engine.setup.steady != PIECES:
            pytest.skip("FlashInfer has full graphs for speculation on this host")


def test_steps_off_the_fast_path_are_counted_with_their_reason(engine):
    run = engine.check([Ask(prompt(4), 8)])
    assert run.fallbacks == ({engine.reason: len(run.steps)} if engine.reason else {"prefill": 1})
