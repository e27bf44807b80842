"""Which shapes start-up tries for the fused pass, and how it reads their times."""

import random
from itertools import product

from vllm_accel.backends.timing import REPLAYS_IN_A_ROUND, settled_times
from vllm_accel.target.shapes import group_shapes


def test_every_shape_follows_one_of_a_few_that_are_no_wider():
    shapes = [shape for shape in product(range(1, 129), range(1, 65)) if shape[0] * shape[1] <= 128]

    groups = group_shapes(shapes)

    assert sorted(sum(groups.values(), [])) == shapes and len(groups) <= 15
    for (rows, query_len), group in groups.items():
        tried = rows * query_len
        assert all(tried <= r * q <= max(2 * tried, 8) for r, q in group)


def rounds(times, interruption, calls):
    def time_round():
        calls.append(None)
        return [[time + interruption() for _ in range(REPLAYS_IN_A_ROUND)] for time in times]

    return time_round


def test_a_quiet_device_is_timed_in_one_round():
    calls = []
    assert settled_times(rounds([4.6, 3.9], lambda: 0, calls)) == [4.6, 3.9]
    assert len(calls) == 1


def test_a_neighbour_that_interrupts_most_replays_does_not_turn_the_verdict():
    rng = random.Random(0)

    def interruption():
        return rng.uniform(0, 3) * (rng.random() < 0.9)

    verdicts = [settled_times(rounds([4.6, 3.9], interruption, [])) for _ in range(300)]
    assert sum(slower < faster for slower, faster in verdicts) <= 6
