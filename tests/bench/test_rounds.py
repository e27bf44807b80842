import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.bench.rounds import Round, Step, steady_rounds, summarise, summarise_phase


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([3, 4, 4, 4, 4]), max_size=60))
def test_only_rounds_deep_in_a_whole_batch_count(batch_sizes):
    # Step i takes 2i - 1 seconds, so its duration names it.
    steps = [Step(i * i, size, 2 * size, 0) for i, size in enumerate(batch_sizes)]
    counted = [(one.seconds + 1) // 2 for one in steady_rounds(steps, 4)]
    assert counted == [i for i in range(3, len(steps)) if batch_sizes[i - 3 : i + 1] == [4] * 4]


def rounds(count, seconds, depth=2, last_depth=None, tokens=2):
    last_depth = depth if last_depth is None else last_depth
    return [Round(0, seconds, depth, last_depth, tokens, 130)] * count


def test_a_stall_moves_the_mean_and_not_the_speed():
    turns = [rounds(9, 0.010) + rounds(1, 0.110), rounds(5, 0.0125, tokens=3)]
    cell = summarise(turns, load=8, rates=[0.8, 0.4])
    assert cell.round_ms == pytest.approx(10)
    assert cell.mean_round_ms == pytest.approx(17.5)
    assert cell.tokens_per_s == pytest.approx(8 * 2.2 / 0.010)
    assert cell.acceptance == pytest.approx(35 / 15)
    assert cell.spread == pytest.approx(0.2)


def test_rare_depths_and_changes_of_depth_are_paid_for():
    turn = rounds(20, 0.01, depth=0) + rounds(1, 0.05, last_depth=0) + rounds(3, 0.02)
    cell = summarise([turn], load=1, rates=[0.8, 0.4, 0.1])
    assert cell.tokens_per_s == pytest.approx((20 + 4 * 2.2) / 0.31)
    assert cell.depths == {0: 20, 2: 4}


def test_phase_settles_when_its_final_depth_holds():
    depths = [5] * 10 + [1, 5] * 5 + [5] * 3 + [1] * 20 + [2] + [1] * 6
    steps = [Step((i + 1) / 10, 4, 8, 4 * depth) for i, depth in enumerate(depths)]
    phase = summarise_phase([steps], load=4)
    assert (phase.depth, phase.settled_s, phase.tokens_per_s) == (1, 2.4, 80)
