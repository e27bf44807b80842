import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.bench.rounds import Round, Step, steady_rounds, summarise


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([3, 4, 4, 4, 4]), max_size=60))
def test_only_rounds_deep_in_a_whole_batch_count(batch_sizes):
    # Step i takes 2i - 1 seconds, so its duration names it.
    steps = [Step(i * i, size, 2 * size) for i, size in enumerate(batch_sizes)]
    counted = [(one.seconds + 1) // 2 for one in steady_rounds(steps, 4)]
    assert counted == [i for i in range(3, len(steps)) if batch_sizes[i - 3 : i + 1] == [4] * 4]


def test_a_stall_moves_the_mean_and_not_the_speed():
    first = [Round(0.010, 2, 130)] * 9 + [Round(0.110, 2, 130)]
    cell = summarise([first, [Round(0.011, 3, 150)] * 5], load=8, rates=[0.8, 0.4])
    assert cell.round_ms == pytest.approx(10)
    assert cell.mean_round_ms == pytest.approx(17)
    assert cell.tokens_per_s == pytest.approx(8 * 2.2 / 0.010)
    assert cell.acceptance == pytest.approx(35 / 15)
    assert cell.spread == pytest.approx(0.1)
