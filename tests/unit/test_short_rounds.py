"""The policy on a model so small that the host's noise is as large as the gaps between depths."""

import pytest

from tests.unit.pipeline import LOOKUP, PAIR, SHAPES, Engine, Host
from vllm_accel.scheduling.costs import FLOOR_ROUNDS, CostModel, Load
from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.shape import DraftShape

LOAD = Load(1, 200)
DEVICE_MS = dict(zip(SHAPES, PAIR.device_ms, strict=True))


def observe(costs, depth, host_ms, rounds):
    """Returns the estimated milliseconds of each of `SHAPES`."""
    shape = DraftShape.chain(depth)
    ms = max(DEVICE_MS[shape], host_ms)
    for _ in range(rounds):
        costs.observe(LOAD, shape, ms / 1000, waited=(ms - host_ms) / 1000)
    return [1000 * seconds for seconds in costs.seconds_by_shape(LOAD).values()]


def test_a_slow_host_sets_one_floor_under_every_shape():
    costs = CostModel(PAIR.table())
    assert observe(costs, 3, 0.4, FLOOR_ROUNDS) == pytest.approx(PAIR.device_ms)
    assert observe(costs, 3, 1.15, 30) == pytest.approx(PAIR.device_ms), "a burst counted"
    assert observe(costs, 3, 1.15, 100) == pytest.approx([max(ms, 1.15) for ms in PAIR.device_ms])
    # The floor falls while another shape runs, so depth 3 need not be tried again.
    assert observe(costs, 7, 0.4, 100) == pytest.approx(PAIR.device_ms)


def test_a_table_that_includes_the_launch_still_ranks_the_shapes():
    costs = CostModel(PAIR.table(lambda _, seconds: seconds + 0.1e-3))
    assert observe(costs, 2, 0.4, 5) == pytest.approx(PAIR.device_ms)


@pytest.mark.parametrize("host_ms", [0.4, 0.9])
def test_a_table_that_is_far_too_high_is_dropped(host_ms):
    ms = observe(CostModel(PAIR.table(lambda _, seconds: 2 * seconds)), 2, host_ms, 5)
    assert ms[2:] == pytest.approx([max(PAIR.device_ms[2], host_ms)] * 7, rel=0.01)


@pytest.mark.parametrize("host_ms", [0.35, 0.55, 0.75, 1.3])
@pytest.mark.parametrize("model", [PAIR, LOOKUP], ids=["pair", "lookup"])
def test_on_a_noisy_host_it_is_as_fast_as_the_best_fixed_shape(model, host_ms):
    def engine():
        return Engine(model, Host(host_ms))

    assert engine().run(DepthPolicy(7, model.table()), 3000) >= 0.98 * engine().best_fixed(3000)


@pytest.mark.parametrize("host_ms", [0.55, 0.75, 1.3])
@pytest.mark.parametrize("model", [PAIR, LOOKUP], ids=["pair", "lookup"])
def test_where_the_hosts_time_is_not_measured_it_is_nearly_as_fast(model, host_ms):
    def engine():
        return Engine(model, Host(host_ms), reports_waits=False)

    assert engine().run(DepthPolicy(7, model.table()), 3000) >= 0.93 * engine().best_fixed(3000)


@pytest.mark.parametrize("seed", range(3))
def test_bursts_of_a_slow_host_do_not_lead_to_trees_that_lose(seed):
    engine = Engine(LOOKUP, Host(0.52), seed)
    engine.run(DepthPolicy(7, LOOKUP.table()), 6000)
    assert sum(shape.is_tree for shape in engine.choices) < 0.02 * len(engine.choices)


@pytest.mark.parametrize("seed", range(3))
def test_a_round_that_waits_for_the_host_is_filled_with_more_drafts(seed):
    engine = Engine(PAIR, Host(1.3), seed)
    engine.run(DepthPolicy(7, PAIR.table()), 600)
    assert sum(shape.is_tree for shape in engine.choices[100:]) > 450
