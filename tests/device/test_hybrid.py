"""Qwen3.5, a Gated DeltaNet hybrid, with its MTP head and prefix caching."""

from functools import partial

import pytest

from tests.device.kit import conditions, scenarios
from tests.device.kit.checks import PIECEWISE, ROUND
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.scenarios import SETTINGS

pytestmark = pytest.mark.only_on("cuda")
SETUP = hybrid_setup(k=3)


class TestHybrid(scenarios.Speculation, scenarios.Hybrid):
    pass


def test_drafting_stops_and_resumes_within_a_request(engine):
    """A row with no drafts must resume from the state of its last accepted token."""
    depths = partial(conditions.depth_by_batch, [3, 3, 3, 0, 0, 0, 0])
    # This engine has no graphs for a uniform step without drafts, so those run piecewise.
    run = engine.check(scenarios.one_and_four(engine.block_size), depths, steady=[ROUND, PIECEWISE])
    drafted = {round_.step.index for round_ in run.replies[0].rounds}
    assert {step.index for step in run.steps if step.steady} - drafted


def test_sampling_follows_the_target(engine):
    scenarios.check_sampling(engine, [SETTINGS[0], SETTINGS[3]])
