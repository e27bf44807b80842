"""Which shapes start-up tries for the fused pass, and how it reads their times."""

import random
from itertools import product

import pytest
import torch

from vllm_accel.backends.timing import REPLAYS_IN_A_ROUND, settled_times
from vllm_accel.target.shapes import group_shapes
from vllm_accel.target.trial import agrees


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


def results(*errors):
    """Nine tokens' errors in each result. A list gives those of its first tokens."""
    return [
        torch.tensor((each * 9)[:9] if isinstance(each, list) else [each] * 9) for each in errors
    ]


@pytest.mark.parametrize(
    ("errors", "noise", "expected"),
    [
        (results(0.004, 0.02, 0.05), None, True),
        (results([0.004] * 8 + [0.05], 0.02, 0.05), None, False),
        (results(0.004, 0.02, 0.2), None, False),
        (results(0.004, 0.02, [0.02] * 8 + [torch.nan]), None, False),
        # Two tokens took another expert at a near tie, and the deep layers part in any case.
        (results(0.03, [0.04] * 7 + [0.3] * 2, 0.4), results(0.04, 0.06, 0.3), True),
        (results(0.03, 0.3, 0.4), results(0.04, 0.06, 0.3), False),
        # A pass that cannot repeat itself excuses nothing.
        (results(1.4, 1.4, 1.4), results(1.4, 1.4, 1.4), False),
        (results(0.03, 0.04, torch.nan), results(0.04, 0.06, torch.nan), False),
    ],
)
def test_errors_count_against_the_models_own_noise(errors, noise, expected):
    assert agrees(errors, noise) == expected
