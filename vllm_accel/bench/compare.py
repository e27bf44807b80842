"""Ratios within one suite of one run, and the project's bars."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from vllm_accel.bench.results import Run, SideResult, SuiteResult
from vllm_accel.bench.suites import PAIR

_SPEED_UP = 1.5
_NO_LOSS = 0.98
_START_UP = 1.25
_EXTRA_GIB = 1.0


class Bar(NamedTuple):
    name: str
    found: str
    # `incomplete`: nothing missed the bar, but something that it needs was not measured.
    verdict: Literal["met", "missed", "incomplete"]


def stock_sides(suite: SuiteResult) -> list[SideResult]:
    return [side for side in suite.sides if side.role != "ours"]


def fastest(sides: Sequence[SideResult], load: int) -> SideResult | None:
    speeds = [(cell.tokens_per_s, side) for side in sides if (cell := side.cell(load))]
    return max(speeds, key=lambda pair: pair[0])[1] if speeds else None


def rival(suite: SuiteResult, side: SideResult) -> SideResult | None:
    """Tuned stock at the same k."""
    return next((s for s in suite.sides if s.role == "tuned" and s.depth == side.depth), None)


def ratio(side: SideResult | None, base: SideResult | None, load: int) -> float | None:
    if side and base and (cell := side.cell(load)) and (base_cell := base.cell(load)):
        return cell.tokens_per_s / base_cell.tokens_per_s
    return None


def worst_gap(side: SideResult) -> float | None:
    gaps = [reply.gap for reply in side.replies if reply.gap is not None]
    return max(gaps) if gaps and len(gaps) == len(side.replies) else None


def is_sound(run: Run) -> bool:
    """No engine failed, and every reply of ours is the target's. Speed does not count."""
    sides = [side for suite in run.suites for side in suite.sides]
    gaps = [reply.gap for side in sides if side.role == "ours" for reply in side.replies]
    right = all(gap is not None and gap <= run.tie_margin for gap in gaps)
    return right and not any(side.error for side in sides)


def bars(run: Run, suite: SuiteResult) -> Iterator[Bar]:
    ours = [side for side in suite.sides if side.role == "ours"]
    if ours and stock_sides(suite):
        yield from _speed_bars(suite, [side for side in ours if side.depth])
        yield from _cost_bars(suite, ours)
    if ours and not suite.acceptance:
        gaps = {side.name: worst_gap(side) for side in ours}
        name = f"Every token within {run.tie_margin:g} of the target's best logit"
        yield _worst(name, gaps, "{:.3f}", at_most=run.tie_margin)


def _speed_bars(suite: SuiteResult, ours: Sequence[SideResult]) -> Iterator[Bar]:
    stock = stock_sides(suite)
    if suite.name == PAIR:
        # The bar names stock with the head and stock without.
        whole = {bool(side.depth) for side in stock} == {False, True}
        yield _best_against_best("the best of stock", ours, stock, 1, whole)
    elif suite.name == "llama-1b":
        tuned = [side for side in stock if side.role == "tuned" and side.depth]
        for load in (1, 8):
            yield _best_against_best("tuned stock", ours, tuned, load, whole=True)
    elif suite.name in ("llama-8b", "qwen3.5-9b"):
        ratios = {
            f"{side.name} at load {load}": ratio(side, rival(suite, side), load)
            for side in ours
            for load in suite.loads
        }
        name = f"No cell under {_NO_LOSS}× tuned stock at the same k"
        yield _worst(name, ratios, "{:.3f}×", at_least=_NO_LOSS)


def _best_against_best(
    what: str, ours: Sequence[SideResult], stock: Sequence[SideResult], load: int, whole: bool
) -> Bar:
    name = f"{_SPEED_UP}× {what} at load {load}"
    side, base = fastest(ours, load), fastest(stock, load)
    if not side or not base or (found := ratio(side, base, load)) is None:
        return Bar(name, "", "incomplete")
    text = f"{found:.3f}× ({side.name} against {base.name})"
    if found < _SPEED_UP:
        return Bar(name, text, "missed")
    # A stock engine that failed might have been the fastest.
    return Bar(name, text, "met" if whole and all(s.cell(load) for s in stock) else "incomplete")


def _cost_bars(suite: SuiteResult, ours: Sequence[SideResult]) -> Iterator[Bar]:
    start_up: dict[str, float | None] = {side.name: None for side in ours}
    memory = dict(start_up)
    for side in ours:
        if (base := rival(suite, side)) is None:
            continue
        # Another wave has other neighbours, and a warmer Triton cache.
        if side.startup_s and base.startup_s and side.wave == base.wave:
            start_up[side.name] = side.startup_s / base.startup_s
        if side.memory_gib and base.memory_gib:
            memory[side.name] = side.memory_gib - base.memory_gib
    name = f"Start-up at most {_START_UP}× tuned stock's"
    yield _worst(name, start_up, "{:.3f}×", at_most=_START_UP)
    name = f"At most {_EXTRA_GIB:g} GiB more memory than tuned stock"
    yield _worst(name, memory, "{:+.2f} GiB", at_most=_EXTRA_GIB)


def _worst(
    name: str,
    values: dict[str, float | None],
    form: str,
    at_least: float | None = None,
    at_most: float | None = None,
) -> Bar:
    known = [(value, where) for where, value in values.items() if value is not None]
    if not known:
        return Bar(name, "", "incomplete")
    value, where = min(known) if at_most is None else max(known)
    text = f"{form.format(value)} at worst ({where})"
    if (at_least is not None and value < at_least) or (at_most is not None and value > at_most):
        return Bar(name, text, "missed")
    return Bar(name, text, "met" if len(known) == len(values) else "incomplete")
