"""`method: auto`, which picks a depth for each step."""

from functools import partial

import pytest

from tests.device.kit import conditions, scenarios, settings
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended  # test_hybrid.py and test_auto_lean.py run `auto` too.

SETUP = Setup(
    Recipe("llama", "eagle"),
    k=3,
    arguments={
        **settings.ARGUMENTS,
        "max_num_seqs": 3,
        "compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 3]},
    },
    auto=True,
)


class TestAuto(scenarios.Decoding, scenarios.AutoDepth, settings.Settings):
    pass


def test_the_seed_test_forgives_no_token_that_lost_clearly(engine):
    ask = Ask(prompt(4), 4, sampling={"temperature": 1.5, "top_p": 0.95, "seed": 3})
    (reply,) = engine.check([ask], partial(conditions.scripted_depths, [0])).replies
    likeliest = engine.models.forward(reply)[0][-2].topk(2).indices.tolist()
    loser = next(token for token in likeliest if token != reply.tokens[3])
    assert scenarios.is_seeded_tie(engine, reply, 3, reply.tokens[3])
    assert not scenarios.is_seeded_tie(engine, reply, 3, loser)
