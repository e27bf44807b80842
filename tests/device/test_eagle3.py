"""Qwen3 with an EAGLE-3 head that has other head counts, its own vocabulary, and samples."""

import pytest

from tests.device.kit import checks, conditions, sampled_drafts, scenarios
from tests.device.kit.checks import EAGER, EAGER_DRAFTER
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.scenarios import SETTINGS
from tests.device.kit.targets import Recipe

SETUP = Setup(
    Recipe("qwen3", "eagle3", heads=24, kv_heads=8, head_size=64, hidden_size=240, draft_heads=40),
    k=4,
    arguments={
        "max_num_seqs": 4,
        # As users of vllm-ascend write it. Three requests are padded to four.
        "compilation_config": {
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [5, 10, 20],
        },
    },
    speculation={"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.6},
    mixed=EAGER,
    profile_memory=True,
)


class TestEagle3(scenarios.RoundCounts, scenarios.OtherHeadCounts):
    pass


@pytest.mark.extended  # test_eagle.py runs these, and the tests below judge this head's drafts.
class TestSpeculation(scenarios.Speculation):
    pass


def test_the_users_capture_sizes_win(engine):
    assert engine.graphs["target"]["count"] == 3, engine.graphs


def test_pad_requests_write_nothing(engine):
    scenarios.check_guarded(engine, scenarios.drain_and_refill(4))


def test_sampled_drafts_are_the_eager_drafters_as_the_batch_changes(engine):
    asks = scenarios.one_and_four(engine.block_size, temperature=0.8)
    eager = engine.check(asks, conditions.eager_drafter, steady=[EAGER_DRAFTER])
    checks.check_same_rounds(eager, engine.check(asks))


@scenarios.both_paths_if_extended
def test_sampled_drafts_keep_the_targets_distribution(engine, path, steady):
    scenarios.check_sampling(engine, [{"temperature": 1.0}, SETTINGS[3]], *path, steady=steady)


@pytest.mark.extended
@pytest.mark.only_on("simulator")  # Elsewhere the two paths round differently.
def test_a_round_judges_drafts_at_the_temperature_that_they_were_drawn_at(engine):
    asks = [Ask(prompt(4, i), 24, sampling={"temperature": 1.5, "seed": i}) for i in range(4)]
    managers = engine.check(asks, conditions.managers_only, steady=[checks.MANAGERS])
    rounds = engine.check(asks)
    assert [reply.tokens for reply in rounds.replies] == [
        reply.tokens for reply in managers.replies
    ]


@pytest.mark.extended
@pytest.mark.only_on("simulator")
def test_planted_fault_a_poor_but_exact_drafter(engine):
    blurred, settings = sampled_drafts.blurred_drafter, [{"temperature": 1.0}]
    with pytest.raises(AssertionError, match="wrong sampled drafts"):
        scenarios.check_sampling(engine, settings, blurred, steady=[EAGER_DRAFTER])
