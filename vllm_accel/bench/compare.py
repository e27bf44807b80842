"""Ratios within one suite of one run."""

from statistics import fmean

from vllm_accel.bench.results import Reply, Run, SideResult, SuiteResult
from vllm_accel.bench.workloads import Case


def stock_sides(suite: SuiteResult) -> list[SideResult]:
    return [side for side in suite.sides if side.role != "ours"]


def named(suite: SuiteResult, name: str | None) -> SideResult | None:
    return next((side for side in suite.sides if side.name == name), None)


def best_stock(suite: SuiteResult, side: SideResult, case: Case) -> SideResult | None:
    """The fastest stock side with the same checkpoints as `side`."""
    if side.variant == "low":  # Stock's drafters did not face the low acceptance.
        return named(suite, "stock-plain")
    candidates = stock_sides(suite)
    if side.role == "ours" and not side.drafter:
        candidates = [other for other in candidates if not other.drafter]
    speeds = [(c.tokens_per_s, s) for s in candidates if (c := s.cell(case.load, case.workload))]
    return max(speeds, key=lambda pair: pair[0])[1] if speeds else None


def base_of(suite: SuiteResult, side: SideResult) -> SideResult | None:
    """The side that a new side was made from, or tuned stock at the same k."""
    if side.base or side.role != "ours" or side.auto:
        return named(suite, side.base)
    return named(suite, f"stock-k{side.depth}" if side.depth else "stock-plain")


def ratio(side: SideResult, base: SideResult | None, case: Case) -> float | None:
    cell = side.cell(case.load, case.workload)
    if cell and base and (base_cell := base.cell(case.load, case.workload)):
        return cell.tokens_per_s / base_cell.tokens_per_s
    return None


def swing_speed(side: SideResult, load: int | None = None) -> float | None:
    """Tokens a second in the phases of one load, or in all with equal time for each."""
    speeds = [phase.tokens_per_s for phase in side.swing if load in (None, phase.load)]
    return fmean(speeds) if speeds else None


def worst_gap(side: SideResult) -> float | None:
    gaps = [reply.gap for reply in side.replies if reply.gap is not None]
    return max(gaps) if gaps and len(gaps) == len(side.replies) else None


def is_right(reply: Reply, margin: float) -> bool:
    return reply.gap is not None and max(reply.gap, reply.logprob_error or 0) <= margin


def is_sound(run: Run) -> bool:
    """No engine or cell failed, and every reply of ours is right. Speed does not count."""
    sides = [side for suite in run.suites for side in suite.sides]
    ours = [side for side in sides if side.role == "ours"]
    right = all(is_right(reply, run.tie_margin) for side in ours for reply in side.replies)
    parsed = not any(cell.schema_errors for side in ours for cell in side.cells)
    return right and parsed and not any(side.error or side.cell_errors for side in sides)
