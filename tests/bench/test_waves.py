from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.bench.sides import Side
from vllm_accel.bench.waves import pack
from vllm_accel.errors import AccelError


def rivals(sizes):
    """A stock and an ours side for each size, in two suites."""
    return [
        Side(
            SimpleNamespace(name=f"suite{depth % 2}"),
            role,
            depth,
            memory_bytes=size,
        )
        for depth, size in enumerate(sizes)
        for role in ("tuned", "ours")
    ]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 100), min_size=1, max_size=9), st.integers(1, 9))
def test_every_side_runs_once_within_the_limits_and_beside_its_rival(sizes, max_engines):
    sides = rivals(sizes)
    waves = pack(sides, 100, max_engines)
    assert sorted(s.label for wave in waves for s in wave) == sorted(s.label for s in sides)
    for wave in waves:
        assert 0 < len(wave) <= max_engines and sum(s.memory_bytes for s in wave) <= 100
        # The driver measures each run of a suite's sides together.
        assert wave == [side for side in sides if side in wave]
        for side in wave:
            if max_engines > 1 and side.memory_bytes <= 50:
                assert sum(other.depth == side.depth for other in wave) == 2


def test_suites_stay_whole_where_they_fit():
    waves = pack(rivals([30, 20, 15, 10]), 100, 8)
    assert [{side.suite.name for side in wave} for wave in waves] == [{"suite0"}, {"suite1"}]


def test_auto_starts_beside_the_deepest_tuned_stock():
    sides = rivals([30, 5, 30])
    auto = Side(sides[0].suite, "ours", 7, auto=True, memory_bytes=30)
    (wave,) = (wave for wave in pack([*sides, auto], 100, 8) if auto in wave)
    assert "suite0/stock-k2" in [side.label for side in wave]


def test_an_engine_that_cannot_fit_is_named():
    with pytest.raises(AccelError, match="suite1/stock-k1 needs"):
        pack(rivals([1, 101]), 100, 8)
