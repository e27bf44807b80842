"""Ratios within one suite of one run."""

from collections.abc import Sequence
from statistics import fmean

from vllm_accel.bench.results import Run, SideResult, SuiteResult


def stock_sides(suite: SuiteResult) -> list[SideResult]:
    return [side for side in suite.sides if side.role != "ours"]


def fastest(sides: Sequence[SideResult], load: int) -> SideResult | None:
    speeds = [(cell.tokens_per_s, side) for side in sides if (cell := side.cell(load))]
    return max(speeds, key=lambda pair: pair[0])[1] if speeds else None


def named(suite: SuiteResult, name: str) -> SideResult | None:
    return next((side for side in suite.sides if side.name == name), None)


def best_stock(suite: SuiteResult, side: SideResult, load: int) -> SideResult | None:
    """What `side` has to beat. Stock's drafters did not face the low acceptance."""
    if side.variant == "low":
        return named(suite, "stock-plain")
    return fastest(stock_sides(suite), load)


def rival(suite: SuiteResult, side: SideResult) -> SideResult | None:
    """Tuned stock at the same k."""
    if side.auto:
        return None
    return next((s for s in suite.sides if s.role == "tuned" and s.depth == side.depth), None)


def ratio(side: SideResult | None, base: SideResult | None, load: int) -> float | None:
    if side and base and (cell := side.cell(load)) and (base_cell := base.cell(load)):
        return cell.tokens_per_s / base_cell.tokens_per_s
    return None


def acceptance_ratios(suite: SuiteResult, variant: str) -> dict[tuple[str, str], float]:
    """By side and category: a variant's acceptance over that of ours at the same fixed k."""
    ratios = {}
    for side in suite.sides:
        base = named(suite, f"ours-k{side.depth}")
        if side.variant != variant or side.auto or base is None:
            continue
        if (cell := side.cell(1)) and (base_cell := base.cell(1)):
            for category, length in cell.acceptance_by_category.items():
                ratios[side.name, category] = length / base_cell.acceptance_by_category[category]
    return ratios


def lean_charge(runs: Sequence[Run]) -> float | None:
    """The share of acceptance that the lean drafter keeps on a real pair, at its worst k."""
    kept = [
        cell.acceptance / base_cell.acceptance
        for run in runs
        for suite in run.suites
        for side in suite.sides
        if not suite.acceptance and side.variant == "lean" and not side.auto
        if (base := named(suite, f"ours-k{side.depth}"))
        if (cell := side.cell(1)) and (base_cell := base.cell(1))
    ]
    return min(1.0, *kept) if kept else None


def swing_speed(side: SideResult, load: int | None = None) -> float | None:
    """Tokens a second in the phases of one load, or in all with equal time for each."""
    speeds = [phase.tokens_per_s for phase in side.swing if load in (None, phase.load)]
    return fmean(speeds) if speeds else None


def worst_gap(side: SideResult) -> float | None:
    gaps = [reply.gap for reply in side.replies if reply.gap is not None]
    return max(gaps) if gaps and len(gaps) == len(side.replies) else None


def is_sound(run: Run) -> bool:
    """No engine failed, and every reply of ours is the target's. Speed does not count."""
    sides = [side for suite in run.suites for side in suite.sides]
    gaps = [reply.gap for side in sides if side.role == "ours" for reply in side.replies]
    right = all(gap is not None and gap <= run.tie_margin for gap in gaps)
    return right and not any(side.error for side in sides)
