"""The project's bars, judged on the sides that ran."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from vllm_accel.bench import compare
from vllm_accel.bench.compare import best_stock, fastest, ratio, rival, stock_sides
from vllm_accel.bench.results import Run, SideResult, SuiteResult
from vllm_accel.bench.suites import PAIR

# The large shapes, with what the lean drafter must gain on each.
_LEAN_GAINS = {"llama-8b": 1.12, "qwen3.5-9b": 1.15}
_REPETITIVE_CATEGORIES = ("summarization", "rag", "code_edit")


class Bar(NamedTuple):
    name: str
    found: str
    # `incomplete`: nothing missed the bar, but something that it needs was not measured.
    verdict: Literal["met", "missed", "incomplete"]


def bars(run: Run, suite: SuiteResult, lean_charge: float | None = None) -> Iterator[Bar]:
    ours = [side for side in suite.sides if side.role == "ours"]
    if stock_sides(suite):
        if fixed := [side for side in ours if not side.auto and not side.variant]:
            yield from _speed_bars(suite, [side for side in fixed if side.depth])
            yield from _cost_bars(suite, fixed)
        yield from _auto_bars(suite, [side for side in ours if side.auto])
        yield from _variant_bars(suite, ours, lean_charge)
    if ours and not suite.acceptance:
        yield from _acceptance_bars(suite)
        gaps = {side.name: compare.worst_gap(side) for side in ours}
        name = f"Every token within {run.tie_margin:g} of the target's best logit"
        yield _at_most(run.tie_margin, name, gaps, "{:.3f}")


def _speed_bars(suite: SuiteResult, ours: Sequence[SideResult]) -> Iterator[Bar]:
    if suite.name == PAIR:
        yield _ahead(1.5, "the best of stock", ours, stock_sides(suite), 1, _has_both(suite))
    elif suite.name == "llama-1b":
        for load in (1, 8):
            yield _ahead(1.5, "tuned stock", ours, _tuned(suite), load)
    elif suite.name in _LEAN_GAINS:
        ratios = {
            f"{side.name} at load {load}": ratio(side, rival(suite, side), load)
            for side in ours
            for load in suite.loads
        }
        yield _at_least(0.98, "No cell under 0.98× tuned stock at the same k", ratios)


def _cost_bars(suite: SuiteResult, ours: Sequence[SideResult]) -> Iterator[Bar]:
    start_up = {side.name: _start_up(side, rival(suite, side)) for side in ours}
    yield _at_most(1.25, "Start-up at most 1.25× tuned stock's", start_up)
    extra: dict[str, float | None] = {side.name: None for side in ours}
    for side in ours:
        if (base := rival(suite, side)) and side.memory_gib and base.memory_gib:
            extra[side.name] = side.memory_gib - base.memory_gib
    yield _at_most(1, "At most 1 GiB more memory than tuned stock", extra, "{:+.2f} GiB")


def _auto_bars(suite: SuiteResult, autos: Sequence[SideResult]) -> Iterator[Bar]:
    if suite.name not in _LEAN_GAINS:
        return
    stock = stock_sides(suite)
    for side in autos:
        ratios = {f"load {n}": ratio(side, best_stock(suite, side, n), n) for n in suite.loads}
        if side.variant == "low":
            yield _at_least(0.95, f"{side.name}: 0.95× no drafter, at 5% acceptance", ratios)
            continue
        whole = _has_both(suite) and all(len(s.cells) == len(suite.loads) for s in stock)
        yield _at_least(0.97, f"{side.name}: no cell under 0.97× the best stock", ratios, whole)
        starts = {f"against {s.name}": _start_up(side, s) for s in stock if s.depth}
        starts = {where: found for where, found in starts.items() if found}
        yield _at_most(1.5, f"{side.name}: start-up at most 1.5× stock's", starts)
        if speed := compare.swing_speed(side):
            others = {s.name: compare.swing_speed(s) for s in suite.sides if not s.auto}
            leads = {f"against {name}": speed / other for name, other in others.items() if other}
            yield _at_least(1, f"{side.name}: ahead of every fixed k under a swinging load", leads)
            waits = {f"phase {n}": p.settled_s for n, p in enumerate(side.swing[1:], start=2)}
            yield _at_most(2, f"{side.name}: settles within 2 s", waits, "{:.2f} s")


def _variant_bars(
    suite: SuiteResult, ours: Sequence[SideResult], charge: float | None
) -> Iterator[Bar]:
    if suite.name == PAIR and (sides := [side for side in ours if side.variant == "all"]):
        yield _ahead(2, "the best of stock", sides, stock_sides(suite), 1, _has_both(suite))
    if suite.name in _LEAN_GAINS and (sides := [side for side in ours if side.variant == "lean"]):
        gain = _LEAN_GAINS[suite.name]
        what = f"tuned stock, lean and {f'charged {1 - charge:.1%}' if charge else 'uncharged'},"
        for load in (1, 8):
            yield _ahead(gain, what, sides, _tuned(suite), load, bool(charge), charge or 1)


def _acceptance_bars(suite: SuiteResult) -> Iterator[Bar]:
    for variant, limit, only in (
        ("lean", 0.97, None),
        ("lookup", 0.98, None),
        ("lookup", 1.25, _REPETITIVE_CATEGORIES),
    ):
        ratios = {
            f"{name}, {category}": found
            for (name, category), found in compare.acceptance_ratios(suite, variant).items()
            if only is None or category in only
        }
        if ratios:
            where = ", ".join(only) if only else "every category"
            yield _at_least(limit, f"With {variant}, {limit}× the acceptance in {where}", ratios)


def _tuned(suite: SuiteResult) -> list[SideResult]:
    return [side for side in suite.sides if side.role == "tuned" and side.depth]


def _has_both(suite: SuiteResult) -> bool:
    """Stock ran with a drafter and without."""
    return {bool(side.depth) for side in stock_sides(suite)} == {False, True}


def _start_up(side: SideResult, base: SideResult | None) -> float | None:
    # Another wave has other neighbours, and a warmer Triton cache.
    if base and side.startup_s and base.startup_s and side.wave == base.wave:
        return side.startup_s / base.startup_s
    return None


def _ahead(
    gain: float,
    what: str,
    ours: Sequence[SideResult],
    stock: Sequence[SideResult],
    load: int,
    whole: bool = True,
    charge: float = 1,
) -> Bar:
    """The fastest of ours against the fastest of stock."""
    name = f"{gain}× {what} at load {load}"
    side, base = fastest(ours, load), fastest(stock, load)
    if not side or not base or (found := ratio(side, base, load)) is None:
        return Bar(name, "", "incomplete")
    text = f"{found * charge:.3f}× ({side.name} against {base.name})"
    # A stock engine that failed might have been the fastest.
    return _verdict(name, text, found * charge >= gain, whole and all(s.cell(load) for s in stock))


def _at_least(
    limit: float, name: str, values: Mapping[str, float | None], whole: bool = True
) -> Bar:
    if not (known := [(value, where) for where, value in values.items() if value is not None]):
        return Bar(name, "", "incomplete")
    value, where = min(known)
    whole = whole and len(known) == len(values)
    return _verdict(name, f"{value:.3f}× at worst ({where})", value >= limit, whole)


def _at_most(
    limit: float, name: str, values: Mapping[str, float | None], form: str = "{:.3f}×"
) -> Bar:
    if not (known := [(value, where) for where, value in values.items() if value is not None]):
        return Bar(name, "", "incomplete")
    value, where = max(known)
    text = f"{form.format(value)} at worst ({where})"
    return _verdict(name, text, value <= limit, len(known) == len(values))


def _verdict(name: str, found: str, holds: bool, whole: bool) -> Bar:
    return Bar(name, found, "missed" if not holds else "met" if whole else "incomplete")
