"""A hybrid model at a fixed depth, where vLLM's scheduler pads a prompt of one token."""

import pytest

from tests.device.kit import settings
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.rank_host import FEW_GRAPHS, SHORT_BLOCKS
from tests.device.kit.records import Ask, prompt

pytestmark = pytest.mark.extended
SETUP = hybrid_setup(k=3, **FEW_GRAPHS | SHORT_BLOCKS)


@pytest.mark.parametrize("seed", range(3))
def test_its_state_holds_no_placeholder_when_it_joins_a_decoding_request(engine, seed):
    short = Ask(prompt(1, seed), 6, start=1, sampling={"logprobs": 5})
    settings.check_logprobs(engine, engine.check([Ask(prompt(7), 14), short]).replies[1], 5)
