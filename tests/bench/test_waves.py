from itertools import product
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
            SimpleNamespace(name=f"suite{depth % 2}", synthetic=True, traffic=None),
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
        # The session measures each run of a suite's sides together.
        assert wave == [side for side in sides if side in wave]
        for side in wave:
            if max_engines > 1 and side.memory_bytes <= 50:
                assert sum(other.depth == side.depth for other in wave) == 2


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=6), st.integers(1, 4))
def test_no_packing_has_fewer_waves(sizes, pairs):
    fewer = len(pack(rivals(sizes), 100, 2 * pairs)) - 1
    for choice in product(range(fewer), repeat=len(sizes)):
        waves = [[s for s, at in zip(sizes, choice, strict=True) if at == n] for n in range(fewer)]
        assert any(len(wave) > pairs or sum(wave) > 50 for wave in waves)


def test_suites_stay_whole_when_that_is_free():
    waves = pack(rivals([30, 20, 15, 10]), 100, 8)
    assert [{side.suite.name for side in wave} for wave in waves] == [{"suite0"}, {"suite1"}]


def test_auto_starts_beside_the_deepest_tuned_stock():
    sides = rivals([30, 5, 30])
    auto = Side(sides[0].suite, "ours", 7, auto=True, memory_bytes=30)
    (wave,) = (wave for wave in pack([*sides, auto], 100, 8) if auto in wave)
    assert "suite0/stock-k2" in [side.label for side in wave]


def test_two_autos_of_a_steady_shape_never_start_together():
    suite = rivals([1])[0].suite
    autos = [Side(suite, "ours", 7, True, variant, memory_bytes=1) for variant in ("all", "low")]
    assert sorted(map(len, pack(autos, 100, 8))) == [1, 1]


def test_an_engine_that_cannot_fit_is_named():
    with pytest.raises(AccelError, match="suite1/stock-k1 needs"):
        pack(rivals([1, 101]), 100, 8)
