"""Data-parallel ranks that vote on a depth, each with the real policy and its own load."""

import random

import pytest

from tests.unit.test_depth_policy import GOOD, POOR, Machine, dense_round, table
from vllm_accel.scheduling.costs import Load
from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.ranks import DepthAgreement
from vllm_accel.scheduling.shape import DraftShape

INTERVAL = 16


def step(agreements, loads, choosers):
    """As the engine cores end a step. Returns whether they compared notes."""
    votes = [each.vote(*rank) for each, *rank in zip(agreements, loads, choosers, strict=True)]
    assert len({vote is None for vote in votes}) == 1, "some ranks would wait for ever"
    if votes[0] is not None:
        for each in agreements:
            each.count(votes, all_idle=not any(loads))
    return votes[0] is not None


@pytest.mark.parametrize("seed", range(5))
def test_ranks_vote_only_when_vllm_compares_notes_and_keep_one_depth(seed):
    rng, agreements = random.Random(seed), [DepthAgreement(INTERVAL) for _ in range(3)]
    choosers = [lambda requests: DraftShape.chain(requests % 4)] * 3
    vllms_counter = 0
    for _ in range(2000):
        loads = [rng.choice([0, 0, 0, 1, 2, 7]) for _ in agreements]
        before, vllms_counter = agreements[0].depth, vllms_counter + 1
        compared = step(agreements, loads, choosers)
        assert compared == (vllms_counter == 1 or vllms_counter % INTERVAL == 0)
        expected = max(loads) % 4 if compared and any(loads) else before
        assert {each.depth for each in agreements} == {expected}
        if compared and not any(loads):
            vllms_counter = 0


@pytest.mark.parametrize("rates", [GOOD, POOR])
@pytest.mark.parametrize("loads", [(1, 0), (0, 2, 256), (96, 90)])
def test_unequal_ranks_get_the_speed_of_the_best_depth_for_the_widest(loads, rates):
    policies = [DepthPolicy(7, table(), steps_per_choice=INTERVAL) for _ in loads]
    choosers = [lambda n, policy=policy: policy.choose(Load(n, 256)) for policy in policies]
    agreements, rng = [DepthAgreement(INTERVAL) for _ in loads], random.Random(0)
    widest, seconds, tokens = max(loads), 0.0, 0.0
    for _ in range(4000):
        depth = agreements[0].depth
        cost = dense_round(widest, depth, 256)
        for policy, requests in zip(policies, loads, strict=True):
            if requests:
                policy.costs.observe(Load(widest, 256), DraftShape.chain(depth), cost)
            if requests and depth:
                draw = rng.random()  # one for all of a rank's requests, which is quicker
                accepted = sum(draw < rate for rate in rates[:depth])
                policy.acceptance.observe({(depth, accepted): min(requests, 8)})
        seconds, tokens = seconds + cost, tokens + widest * (1 + sum(rates[:depth]))
        step(agreements, loads, choosers)
    assert tokens / seconds >= 0.97 * Machine(0).best(widest, rates)
