"""The policy against a made-up machine, whose true costs it has to find out."""

import json
import random
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import pytest

from vllm_accel.compilation.plan import size_grid
from vllm_accel.scheduling.acceptance import Acceptance
from vllm_accel.scheduling.costs import CostModel, Load, without_noise
from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape

chain = DraftShape.chain
DEPTHS = (0, 1, 2, 3, 5, 7)
GOOD = (0.79, 0.57, 0.43, 0.29, 0.24, 0.14, 0.08)
POOR = tuple(0.05**position for position in range(1, 8))
TRACES = json.loads((Path(__file__).parent / "data/load_traces.json").read_text())["traces"]


def pad_round(requests, depth):
    """Bound by memory up to about 200 tokens, and by compute from there."""
    return max(4.8e-3, 24e-6 * requests * (depth + 1)) + 0.15e-3 + 0.26e-3 * depth


def dense_round(requests, depth, context):
    return pad_round(requests, depth) + 30e-9 * requests * context


def recurrent_round(requests, depth, context):
    """Each verified token writes a state, which pad rows skip."""
    return pad_round(requests, depth) + 60e-6 * requests * (depth + 1)


def table():
    return {
        chain(depth): [
            (n, pad_round(n, depth)) for n in size_grid(256, 4) if n * (depth + 1) <= 1024
        ]
        for depth in DEPTHS
    }


@dataclass
class Machine:
    seed: int
    true_round: object = dense_round
    policy: DepthPolicy = field(default_factory=lambda: DepthPolicy(7, table()))

    def __post_init__(self):
        self.rng = random.Random(self.seed)

    def run(self, seconds, requests, rates, context=256, growth=0):
        """Returns the expected tokens a second, and the settled depth at each step."""
        now, tokens, depths = 0.0, 0.0, []
        while now < seconds:
            load = Load(requests, context + growth * len(depths))
            depth = self.policy.choose(load).depth
            cost = self.true_round(requests, depth, load.context)
            stall = 3 if self.rng.random() < 0.02 else 1
            self.policy.costs.observe(load, chain(depth), cost * self.rng.gauss(1, 0.01) * stall)
            if depth:
                draws = (self.rng.random() for _ in range(requests))
                self.policy.acceptance.observe(
                    Counter((depth, sum(u < rate for rate in rates[:depth])) for u in draws)
                )
            now, tokens = now + cost, tokens + requests * (1 + sum(rates[:depth]))
            depths.append(self.policy.shape.depth)
        return tokens / now, depths

    def best(self, requests, rates, context=256):
        return max(
            requests * (1 + sum(rates[:depth])) / self.true_round(requests, depth, context)
            for depth in DEPTHS
            if requests * (depth + 1) <= 1024
        )


def switches(depths):
    return sum(a != b for a, b in pairwise(depths))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("true_round", [dense_round, recurrent_round])
@pytest.mark.parametrize("rates", [GOOD, POOR])
@pytest.mark.parametrize("requests", [1, 8, 32, 96, 256])
def test_it_settles_near_the_best_depth_and_stays(requests, rates, true_round, seed):
    machine = Machine(seed, true_round)
    machine.run(2, requests, rates)
    speed, depths = machine.run(8, requests, rates)
    assert speed >= 0.975 * machine.best(requests, rates)
    assert switches(depths) <= 6


@pytest.mark.parametrize("seed", range(3))
def test_it_follows_a_swinging_load(seed):
    machine = Machine(seed)
    for requests in (1, 256, 1, 256, 32):
        machine.run(1, requests, GOOD)
        assert machine.run(2, requests, GOOD)[0] >= 0.97 * machine.best(requests, GOOD)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("requests", [1, 32, 96])
def test_it_notices_when_drafting_pays_again(requests, seed):
    machine = Machine(seed, recurrent_round)
    machine.run(5, requests, [0.0] * 7)
    assert machine.policy.shape == NO_DRAFTS
    machine.run(6, requests, GOOD)
    assert machine.policy.shape.depth > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_long_stall_does_not_rule_a_depth_out(seed):
    machine = Machine(seed)
    for _ in range(5):
        machine.policy.costs.observe(Load(1, 256), chain(5), 3 * dense_round(1, 5, 256))
    machine.run(1, 1, GOOD)
    assert machine.run(3, 1, GOOD)[0] >= 0.97 * machine.best(1, GOOD)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rates", [GOOD, POOR])
@pytest.mark.parametrize(
    "spoil",
    [lambda t: 2 * t, lambda t: 0.05, lambda t: 1.08 * t, lambda t: 1.3 * t, lambda t: 1e-6],
)
def test_live_rounds_overrule_a_spoilt_table(spoil, rates, seed):
    """Another process may have shared the device while the table was timed."""
    spoilt = {shape: [(n, spoil(t)) for n, t in row] for shape, row in table().items()}
    machine = Machine(seed, policy=DepthPolicy(7, spoilt))
    machine.run(2, 1, rates)
    assert machine.run(8, 1, rates)[0] >= 0.97 * machine.best(1, rates)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("rates", "spoilt_depths"), [(POOR, (0, 1, 2)), (GOOD, (3, 5, 7))])
def test_a_table_that_is_wrong_only_about_the_depths_not_taken_is_found_out(
    rates, spoilt_depths, seed
):
    """Live rounds agree with the table about the depth that it leads to."""
    spoilt = table()
    for shape in map(chain, spoilt_depths):
        spoilt[shape] = [(n, 1.5 * seconds) for n, seconds in spoilt[shape]]
    machine = Machine(seed, policy=DepthPolicy(7, spoilt))
    machine.run(8, 1, rates)  # The budget for probes allows one in about three seconds.
    assert machine.run(8, 1, rates)[0] >= 0.97 * machine.best(1, rates)


def test_a_depth_is_kept_until_it_is_timed_though_prompts_delay_that():
    policy, load = DepthPolicy(7, table()), Load(1, 256)
    policy.acceptance.observe({(7, 0): 500, (7, 1): 500})
    first = policy.choose(load)
    policy.acceptance.observe({(7, 2): 150})  # which makes depth 2 a little better
    for step in range(20):
        assert policy.choose(load) == first == chain(1)
        if step % 4 == 3:
            policy.costs.observe(load, first, pad_round(1, 1))
    assert policy.costs.was_timed(load, first)
    assert policy.choose(load) == chain(2)


@pytest.mark.parametrize("name", TRACES)
def test_on_a_recorded_load_it_beats_every_fixed_depth(name):
    def fixed(depth):
        return sum(
            seconds * requests * (1 + sum(GOOD[:depth])) / dense_round(requests, depth, 256)
            for seconds, requests in TRACES[name]
        )

    machine = Machine(0)
    made = sum(seconds * machine.run(seconds, n, GOOD)[0] for seconds, n in TRACES[name])
    assert made > max(map(fixed, DEPTHS))


def test_long_contexts_make_deeper_rounds_pay():
    def depth_at(context):
        return Machine(0).run(5, 200, GOOD, context)[1][-1]

    assert depth_at(8000) > depth_at(100)


def test_growing_contexts_are_not_blamed_on_the_current_depth():
    costs, short, long = CostModel(table()), Load(64, 520), Load(64, 1900)
    for load, depth in [(short, 2), (short, 3), (long, 3)]:
        for _ in range(5):
            costs.observe(load, chain(depth), dense_round(64, depth, load.context))
    assert costs.seconds_by_shape(long)[chain(2)] == pytest.approx(dense_round(64, 2, long.context))


def test_a_load_that_was_never_timed_costs_at_least_what_shorter_contexts_did():
    costs, timed = CostModel(table()), Load(64, 600)
    shorter, longer, fewer = Load(64, 100), Load(64, 9000), Load(8, 9000)
    before = {load: costs.seconds_by_shape(load) for load in (shorter, longer, fewer)}
    for _ in range(5):
        costs.observe(timed, chain(1), dense_round(64, 1, timed.context))
    assert costs.seconds_by_shape(longer) == costs.seconds_by_shape(timed) != before[longer]
    assert all(costs.seconds_by_shape(load) == before[load] for load in (shorter, fewer))


@pytest.mark.parametrize("seed", range(10))
def test_it_chooses_only_depths_that_have_a_graph(seed):
    machine, rng = Machine(seed), random.Random(seed)
    for _ in range(100):
        requests = rng.randint(1, 300)
        depth = machine.policy.choose(Load(requests, rng.randint(0, 9000))).depth
        assert depth == 0 or requests <= table()[chain(depth)][-1][0]


def test_an_untried_position_is_taken_to_be_like_the_last():
    acceptance = Acceptance(3)
    acceptance.observe({(1, 1): 2000, (1, 0): 2000})
    assert acceptance.tokens_by_depth() == pytest.approx([1, 1.5, 1.75, 1.875], abs=0.01)


def test_a_stall_while_timing_does_not_stay_in_the_table():
    timed = {chain(0): [(1, 9.0), (2, 1.1)], chain(1): [(1, 1.05), (2, 1.3)]}
    assert without_noise(timed) == {
        chain(0): [(1, 1.05), (2, 1.1)],
        chain(1): [(1, 1.05), (2, 1.3)],
    }


def depths_with_trials(policy, requests, reports, tried, accepted):
    """Every step's depth, while lookup alone sends these trials for each request."""
    depths = []
    for _ in range(reports):
        depths += [policy.choose(Load(requests, 256)).depth for _ in range(8)]
        policy.observe_trials([n * requests for n in tried], [n * requests for n in accepted], 8)
    return depths


@pytest.mark.parametrize("requests", [1, 8, 64])
def test_lookup_alone_never_probes_and_resumes_when_copying_starts(requests):
    policy = DepthPolicy(7, table())
    fresh = depths_with_trials(policy, requests, 400, [8] + [0] * 6, [0] * 7)
    assert not any(fresh[256:])
    copying = depths_with_trials(policy, requests, 6, [1] * 7, [1] * 7)
    assert copying[-1] > 0
