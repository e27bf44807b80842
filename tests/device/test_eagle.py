"""Llama with an EAGLE head and default graphs: the main path, under every dense fault scenario."""

import random
from functools import partial

import pytest

from tests.device.kit import conditions, faults, scenarios, settings
from tests.device.kit.checks import MANAGERS
from tests.device.kit.drafters import DRAFT_POSITIONS
from tests.device.kit.engine import EngineError, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.scenarios import SETTINGS
from tests.device.kit.targets import Recipe

MAX_GRAPHS = 80  # the full plan has over 100
SETUP = Setup(
    Recipe("llama", "eagle"),
    k=3,
    warm_up=True,
    at_start=(partial(conditions.few_streams, MAX_GRAPHS), conditions.small_logits_chunks),
    arguments=settings.ARGUMENTS,
)


class TestEagle(scenarios.Speculation, scenarios.RoundCounts, settings.Settings):
    pass


def test_the_plugin_serves_the_chosen_device(engine):
    assert engine.facts["report"]["device"] == engine.device.kind
    assert engine.facts["async_scheduling"]
    for role in ("round", *MANAGERS):
        assert engine.graphs[role]["max_requests"] == engine.max_num_seqs, engine.graphs


@pytest.mark.only_on("simulator")
def test_the_plan_is_thinned_to_fit_a_small_stream_quota(engine):
    assert MAX_GRAPHS / 2 < engine.facts["live_graphs"] <= MAX_GRAPHS


@scenarios.both_paths
def test_only_scheduled_slots_of_the_cache_change(engine, path, steady):
    scenarios.check_guarded(engine, scenarios.drain_and_refill(5), *path, steady=steady)


@scenarios.both_paths
def test_one_and_four_requests_alternate_across_a_block_edge(engine, path, steady):
    engine.check(scenarios.one_and_four(engine.block_size), *path, steady=steady)


@scenarios.both_paths
def test_the_device_may_lag_far_behind_the_host(engine, path, steady):
    engine.check([Ask(prompt(4), 40)], conditions.lagging_device, *path, steady=steady)


def test_prompts_around_the_drafters_own_position_limit(engine):
    asks = [Ask(prompt(DRAFT_POSITIONS + extra), 8) for extra in (-4, 0, 1)]
    engine.check([Ask(prompt(4), 16), *asks])


def test_prompts_that_leave_less_room_than_a_round_needs(engine):
    """Their drafts would lie beyond the target's last position."""
    text = prompt(engine.max_model_len)
    asks = [Ask(text[:-room], room, start=2) for room in (1, 2, engine.setup.k + 1)]
    engine.check([Ask(prompt(4), 28), *asks])


def test_chunks_of_any_size_give_the_drafter_the_next_prompt_token(engine):
    """A last chunk of k + 1 tokens has the shape of a decode step."""
    asks = [Ask(prompt(length), 6, start=4 * i) for i, length in enumerate((4, 33, 36, 64))]
    engine.check(asks, partial(conditions.chunks_of, 32))


@pytest.mark.parametrize("extra", [-1, 0, 1])
def test_prefix_cache_hits_keep_the_drafts_right(engine, extra):
    size = engine.block_size
    shared = prompt(3 * size + extra)
    diverging = shared[: 2 * size] + prompt(5)
    asks = [*(Ask(shared, 5, start) for start in (0, 6, 9)), Ask(diverging, 5, start=12)]
    first, *later = engine.check(asks).replies
    assert first.cached_tokens == 0
    assert all(reply.cached_tokens >= size for reply in later)


def test_preemption_and_disconnects(engine):
    """Each request grows to two blocks, and the cache holds five."""
    leaves = dict(zip((1, 4), random.Random(0).sample(range(5, 12), 2), strict=True))
    asks = [Ask(prompt(engine.block_size - 8, i), 14, abort=leaves.get(i)) for i in range(6)]
    run = engine.check(asks, partial(conditions.free_blocks, 5))
    assert run.preemptions


@pytest.mark.extended  # The next test samples at three temperatures too.
def test_temperatures_are_followed(engine):
    scenarios.check_sampling(engine, [{"temperature": 0.5}, {"temperature": 1.1}])


@scenarios.both_paths_if_extended
def test_top_k_and_top_p_are_followed(engine, path, steady):
    scenarios.check_sampling(engine, SETTINGS[1:], *path, steady=steady)


def test_a_seeded_request_repeats(engine):
    def sample(*seeds):
        asks = [Ask(prompt(4), 10, sampling=SETTINGS[3] | {"seed": seed}) for seed in seeds]
        return [reply.tokens for reply in engine.check(asks).replies]

    one, two = sample(1, 2)
    assert one != two
    assert sample(2, 1) == [two, one]


@pytest.mark.only_on("cuda")
def test_no_step_waits_for_the_device(engine):
    assert engine.check([Ask(prompt(4), 20)]).host_waits == 0


@pytest.mark.only_on("simulator")
class TestPlantedFaults:
    """The last of these breaks the engine, so they end the module."""

    def test_a_skipped_update(self, engine):
        with pytest.raises(AssertionError, match="wrong drafts") as caught:
            engine.check([Ask(prompt(4), 16)], faults.skipped_update)
        assert "wrong text" not in str(caught.value), "only the drafts can show this fault"

    def test_bound_lengths(self, engine):
        with pytest.raises(AssertionError, match="wrong text"):
            engine.check([Ask(prompt(4), 16)], faults.bound_lengths)

    def test_stale_pad_rows(self, engine):
        with pytest.raises(AssertionError, match="stray writes"):
            scenarios.check_guarded(engine, [Ask(prompt(5), 6)], faults.stale_pad_rows)

    def test_one_parameter_set_for_draft_prefill_and_decode(self, engine):
        with pytest.raises(EngineError, match="(?i)deadlock|cannot run a batch"):
            engine.check(scenarios.one_and_four(engine.block_size), faults.shared_draft_parameters)
