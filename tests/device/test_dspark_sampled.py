"""The method `dspark` at a fixed depth, with sampled drafts and the drafter's own weights."""

from unittest.mock import patch

import pytest

from tests.device.kit import block_scenarios, checks, scenarios
from tests.device.kit.records import Ask, prompt

pytestmark = pytest.mark.extended
SAMPLED = {"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.6}
SETUP = block_scenarios.setup_of("dspark", speculation=SAMPLED, auto=False, at_start=())


def test_greedy_requests_get_the_references_drafts(engine):
    assert engine.check([Ask(prompt(9), 12), Ask(prompt(14), 12)]).acceptance > 0.2


def test_sampling_follows_the_target_beside_a_pad_row(engine):
    with patch.object(engine, "max_num_seqs", 3):
        scenarios.check_sampling(engine, scenarios.SETTINGS[:1], steady=[checks.ROUND])
