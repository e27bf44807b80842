"""The policy on a model so small that the host's noise is as large as the gaps between depths."""

import random

import pytest

from vllm_accel.scheduling.costs import CostModel, Load
from vllm_accel.scheduling.policy import DepthPolicy

LOAD = Load(1, 200)
# Milliseconds of SmolLM2-135M by drafts: with the example drafter, and with lookup alone.
PAIR = {0: 0.56, 1: 0.61, 2: 0.67, 3: 0.74, 5: 0.85, 7: 0.97, 15: 1.1, 31: 1.2, 63: 1.4}
LOOKUP = {0: 0.54, 1: 0.54, 2: 0.55, 3: 0.55, 5: 0.57, 7: 0.57, 15: 0.7, 31: 0.77, 63: 0.77}


def table(device, scale=1.0):
    return {drafts: [(1, scale * ms / 1000)] for drafts, ms in device.items()}


def observe(costs, depth, ms, rounds):
    for _ in range(rounds):
        costs.observe(LOAD, depth, ms / 1000)
    return {depth: 1000 * seconds for depth, seconds in costs.seconds_by_depth(LOAD).items()}


def lookup_policy():
    """Its trees give 5 to 10% more tokens than its chains."""
    policy = DepthPolicy(7, table(LOOKUP))
    policy.observe_trials([1000, 220, 110, 70, 50, 40, 35], [220, 110, 70, 50, 40, 35, 30], 1)
    policy.tree_gain.observe(63, 10_900, 10_000)
    return policy


def test_a_cost_rises_only_if_the_host_stays_slow_and_falls_at_once():
    costs = CostModel(table(PAIR))
    observe(costs, 3, 0.75, rounds=15)
    assert observe(costs, 3, 1.15, rounds=15)[3] < 0.85
    assert observe(costs, 3, 1.15, rounds=450)[3] == pytest.approx(1.15, rel=0.01)
    assert observe(costs, 3, 0.75, rounds=15)[3] == pytest.approx(0.75)


def test_a_table_that_is_a_little_high_still_ranks_the_depths():
    ms = observe(CostModel(table(PAIR, 1.15)), 2, PAIR[2], rounds=15)
    assert 0.4 < ms[0] < ms[2] < ms[3] < ms[7] < ms[63]
    assert ms[3] == pytest.approx(PAIR[3], rel=0.02)


def test_a_table_that_is_far_too_high_is_dropped():
    ms = observe(CostModel(table(PAIR, 2)), 2, PAIR[2], rounds=15)
    assert ms[3] == pytest.approx(PAIR[2], rel=0.01)


@pytest.mark.parametrize(("scale", "taken"), [(1, False), (10, True)])
def test_a_small_gain_is_worth_a_free_tree_only_in_a_long_round(scale, taken):
    policy = lookup_policy()
    policy.costs = CostModel(table(dict.fromkeys(LOOKUP, 0.6), scale))
    assert (policy.choose(LOAD, trees=True) > 7) == taken


@pytest.mark.parametrize("seed", range(5))
def test_bursts_of_a_slow_host_do_not_lead_to_trees_that_lose(seed):
    rng, policy, choices = random.Random(seed), lookup_policy(), []
    for _ in range(300):
        host = 0.9 if rng.random() < 0.1 else 0.52
        for _ in range(20):
            choices.append(drafts := policy.choose(LOAD, trees=True))
            policy.costs.observe(LOAD, drafts, max(LOOKUP[drafts], rng.gauss(host, 0.03)) / 1000)
    assert sum(drafts > 7 for drafts in choices) < 0.02 * len(choices)


@pytest.mark.parametrize("seed", range(3))
def test_a_round_that_waits_for_the_host_is_filled_with_more_drafts(seed):
    """The host needs 1.3 ms for any step."""
    policy = DepthPolicy(7, table(PAIR))
    policy.acceptance.observe({(7, 0): 620, (7, 1): 220, (7, 2): 110, (7, 4): 50})
    rng, choices = random.Random(seed), []
    for _ in range(600):
        choices.append(drafts := policy.choose(LOAD, trees=True))
        policy.costs.observe(LOAD, drafts, max(PAIR[drafts], rng.gauss(1.3, 0.1)) / 1000)
    assert sum(drafts > 7 for drafts in choices[100:]) > 450
