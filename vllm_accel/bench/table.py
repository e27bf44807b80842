"""Renders runs as Markdown."""

import json
import re
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from vllm_accel.bench.compare import base_of, best_stock, is_right, ratio, swing_speed, worst_gap
from vllm_accel.bench.results import Cell, Run, SideResult, SuiteResult
from vllm_accel.bench.suites import NO_DRAFTER
from vllm_accel.bench.workloads import STEADY, Case

SIMULATED = "SIMULATED: these are a CPU's times, and say nothing about an NPU's speed"
# With fewer requests than this for each category, their acceptance is mostly noise.
_CATEGORY_REQUESTS = 4


def render(runs: Sequence[Run]) -> str:
    blocks = []
    for run in runs:
        versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
        blocks += [
            f"## {_text(run.device.name)}",
            f"{run.started}; {run.device.memory_gib:.0f} GiB, {run.cores} cores; {versions}.",
        ]
        if host := run.host:
            blocks.append(
                f"The host takes {host.python_loop_ms:.0f} ms for a million turns of a Python "
                f"loop, and {host.launch_us:.1f} µs to launch a kernel."
            )
        for suite in run.suites:
            blocks += _suite(run, suite)
    return "\n\n".join(blocks) + "\n"


def describe(suite: SuiteResult) -> str:
    mode = "serving traffic" if suite.traffic else "steady greedy decoding"
    parts = ["no drafter" if suite.method == NO_DRAFTER else suite.method, mode]
    if suite.widened:
        parts.append("widened to an 8B model's cost")
    if suite.acceptance:
        parts.append("random weights")
        if suite.method != NO_DRAFTER:
            parts.append("synthetic acceptance")
    return ", ".join(parts)


def _suite(run: Run, suite: SuiteResult) -> Iterator[str]:
    yield f"### {_text(suite.name)}: {describe(suite)}"
    if run.device.simulated:
        yield f"**{SIMULATED}.**"
    if not suite.acceptance:
        yield f"{_text(suite.model)}, {suite.prompts} prompts, up to {suite.tokens} tokens a reply."
    elif suite.method != NO_DRAFTER:
        yield f"Imposed acceptance by position: {', '.join(map(str, suite.acceptance))}."
        if any(side.variant == "low" for side in suite.sides):
            yield "ours-auto-low has 5% at each position, and is compared with stock-plain."
    if suite.sampling:
        yield f"Every request has {_text(json.dumps(suite.sampling))}."
    categories = [_categories(suite, case) for case in suite.cases if case.load == 1]
    for rows in (_cells(suite), *categories, _swings(suite), _engines(run, suite)):
        if rows:
            yield _table(rows)
    cells = [cell for side in suite.sides for cell in side.cells]
    if repeated := next((cell for cell in cells if cell.repeated_prompts), None):
        yield (
            f"**Prompts repeat from {Case(repeated.workload, repeated.load)} on**, which favours a "
            "side that remembers earlier replies. Give more with --prompts, or lower --requests."
        )
    for side in suite.sides:
        yield from _problems(run, suite, side)
    if suite.check_error:
        yield f"**The replies could not be checked.** {_text(suite.check_error)}"


def _problems(run: Run, suite: SuiteResult, side: SideResult) -> Iterator[str]:
    name = _text(side.name)
    cases = [c for c in suite.cases if not side.brief or c.workload == suite.cases[0].workload]
    if side.error:
        yield f"**{name} failed.** {_text(side.error)} (logs/{_text(side.log)})"
    elif len(side.cells) + len(side.cell_errors) < len(cases):
        yield f"**{name} has not been measured in every cell.**"
    if side.count_error:
        yield f"**The experts of {name} could not be counted.** {_text(side.count_error)}"
    for case, error in side.cell_errors.items():
        yield f"**{name} failed for {case}.** {_text(error)}"
    for cell in side.cells:
        case = str(Case(cell.workload, cell.load))
        if cell.preemptions:
            yield f"**{name} preempted {cell.preemptions} requests for {case}.**"
        for error in cell.schema_errors:
            yield f"**{name} broke the schema for {case}.** {_text(error)}"
    wrong = [r for r in side.replies if r.gap is not None and not is_right(r, run.tie_margin)]
    if wrong:
        where = dict.fromkeys(str(Case(reply.workload, reply.load)) for reply in wrong)
        yield f"**{name} differs from the fp32 target** for {', '.join(where)}."


def _cells(suite: SuiteResult) -> list[dict[str, str]]:
    rows = []
    for case in suite.cases:
        for side in suite.sides:
            if cell := side.cell(case.load, case.workload):
                best, base = best_stock(suite, side, case), base_of(suite, side)
                of_base = ratio(side, base, case)
                row = {
                    "Workload": case.workload if suite.traffic else "",
                    "Load": str(case.load),
                    "Side": _text(side.name),
                    "Tokens/s": _number(cell.tokens_per_s, ",.0f"),
                    "× best stock": _number(ratio(side, best, case), ".3f"),
                    "× base": f"{of_base:.3f} {_text(base.name)}" if base and of_base else "",
                    "TTFT ms": _number(cell.ttft_ms, ".1f"),
                    "TPOT ms": _number(cell.tpot_ms, ".2f"),
                    "p99 TPOT ms": _number(cell.tpot_p99_ms, ".2f"),
                    "Round ms": _number(cell.round_ms, ".3f"),
                    "Mean round ms": _number(cell.mean_round_ms, ".3f"),
                    "Spread": _number(cell.spread, ".1%"),
                    "Acceptance": _number(cell.acceptance if side.depth else None, ".2f"),
                    "Depth": _depths(cell.depths) if side.auto else "",
                    "Experts": _experts(cell),
                    "Fast path": _fast_path(cell),
                }
                rows.append(row)
    return rows


def _experts(cell: Cell) -> str:
    touched = cell.touched
    return f"{touched.experts:.1f} by {touched.tokens:.1f} tokens" if touched else ""


def _fast_path(cell: Cell) -> str:
    if cell.fast_path_share is None and cell.round_share:  # Format 1 has only this share.
        return f"{cell.round_share:.0%} of all steps"
    return _number(cell.fast_path_share, ".1%")


def _depths(rounds: dict[int, int]) -> str:
    depth = max(rounds, key=rounds.__getitem__, default=None)
    return "" if depth is None else f"{depth} ({rounds[depth] / sum(rounds.values()):.0%})"


def _categories(suite: SuiteResult, case: Case) -> list[dict[str, str]]:
    cells = {
        _text(side.name): cell
        for side in suite.sides
        if side.depth and (cell := side.cell(case.load, case.workload))
    }
    first = next(iter(cells.values()), None)
    if first is None or len(categories := first.acceptance_by_category) < 2:
        return []
    if case.workload != STEADY and (first.requests or 0) < _CATEGORY_REQUESTS * len(categories):
        return []
    return [
        {"Workload": case.workload if suite.traffic else "", "Acceptance in": _text(category)}
        | {name: f"{cell.acceptance_by_category[category]:.2f}" for name, cell in cells.items()}
        for category in categories
    ]


def _swings(suite: SuiteResult) -> list[dict[str, str]]:
    rows = []
    for side in suite.sides:
        if side.swing:
            row = {
                "Swinging load": _text(side.name),
                "Tokens/s": _number(swing_speed(side), ",.0f"),
            }
            for load in (min(suite.loads), max(suite.loads)):
                row[f"At load {load}"] = _number(swing_speed(side, load), ",.0f")
            row["Depths"] = ", ".join(str(phase.depth) for phase in side.swing)
            settled = max(phase.settled_s for phase in side.swing[1:])
            rows.append(row | {"Settled s": _number(settled if side.auto else None, ".2f")})
    return rows


def _engines(run: Run, suite: SuiteResult) -> list[dict[str, str]]:
    rows = []
    for side in suite.sides:
        if side.startup_s is not None:
            gap = worst_gap(side)
            right = [reply for reply in side.replies if is_right(reply, run.tie_margin)]
            errors = [r.logprob_error for r in side.replies if r.logprob_error is not None]
            schemas = sum(cell.schema_replies for cell in side.cells)
            valid = schemas - sum(len(cell.schema_errors) for cell in side.cells)
            row = {
                "Side": _text(side.name),
                "Wave": _number(side.wave, "d"),
                "Start-up s": _number(side.startup_s, ".0f"),
                "Memory GiB": _number(side.memory_gib, ".2f"),
                "Logged graph GiB": _number(side.logged_graph_gib, ".2f"),
                "Fused shapes": _fused_shapes(side),
                "Right replies": "" if gap is None else f"{len(right)} of {len(side.replies)}",
                "Worst gap": _number(gap, ".3f"),
                "Worst logprob error": _number(max(errors, default=None), ".3f"),
                "Valid JSON": f"{valid} of {schemas}" if schemas else "",
            }
            rows.append(row)
    return rows


def _fused_shapes(side: SideResult) -> str:
    shapes = (side.report or {}).get("fused_target")
    used = [shape for shape in shapes or () if shape.get("used")]
    return "" if shapes is None else f"{len(used)} of {len(shapes)}"


def _table(rows: list[dict[str, str]]) -> str:
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    words = ("Workload", "Side", "× base", "Acceptance in", "Swinging load")
    table: str = tabulate(
        [[row[column] for column in columns] for row in rows],
        headers=columns,
        tablefmt="pipe",
        disable_numparse=True,
        colalign=["left" if column in words else "right" for column in columns],
    )
    return table


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _text(text: str) -> str:
    """Keep a name or a message from being read as Markdown or HTML."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))
