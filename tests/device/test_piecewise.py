"""Piecewise graphs only, one request at a time, with synchronous scheduling."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.checks import PIECEWISE
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
PIECES = PIECEWISE | {"draft_decode": "eager"}
SETUP = Setup(
    Recipe("qwen3", "eagle"),
    k=2,
    arguments={
        "max_num_seqs": 1,
        "async_scheduling": False,
        "compilation_config": {"cudagraph_mode": "PIECEWISE"},
    },
    steady=PIECES,
    mixed=PIECES,
)


class TestPiecewise(scenarios.Decoding):
    pass


def test_steps_are_counted_with_the_reason_for_having_no_round_graph(engine):
    run = engine.check([Ask(prompt(4), 8)])
    assert run.fallbacks == {"no full decode graphs for the target": len(run.steps)}
