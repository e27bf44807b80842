"""Renders runs as Markdown."""

import re
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from vllm_accel.bench.bars import bars
from vllm_accel.bench.compare import best_stock, lean_charge, ratio, rival, swing_speed, worst_gap
from vllm_accel.bench.results import Run, SuiteResult

SIMULATED = "SIMULATED: these are a CPU's times, and say nothing about an NPU's speed"


def render(runs: Sequence[Run]) -> str:
    blocks = []
    for run in runs:
        versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
        blocks += [
            f"## {_text(run.device.name)}",
            f"{run.started}; {run.device.memory_gib:.0f} GiB, {run.cores} cores; {versions}.",
        ]
        for suite in run.suites:
            blocks += _suite(run, suite, lean_charge(runs))
    return "\n\n".join(blocks) + "\n"


def workload(suite: SuiteResult) -> str:
    if suite.acceptance:
        return "random weights, synthetic acceptance"
    return f"{suite.prompts} prompts over HTTP"


def _suite(run: Run, suite: SuiteResult, charge: float | None) -> Iterator[str]:
    yield f"### {_text(suite.name)}: {suite.method}, {workload(suite)}"
    if run.device.simulated:
        yield f"**{SIMULATED}.**"
    if suite.acceptance:
        yield f"Imposed acceptance by position: {', '.join(map(str, suite.acceptance))}."
        if any(side.variant == "low" for side in suite.sides):
            yield "ours-auto-low has 5% at each position, and is held against stock-plain."
        if any(side.variant == "lean" for side in suite.sides):
            yield "Only the bars charge a lean side the acceptance that it loses on the real pair."
    else:
        yield f"{_text(suite.model)}, greedy, up to {suite.tokens} tokens a reply."
    for rows in (_cells(suite), _categories(suite), _swings(suite), _engines(run, suite)):
        if rows:
            yield _table(rows)
    verdicts = [
        {"Bar": bar.name, "Found": _text(bar.found), "Verdict": f"**{bar.verdict}**"}
        for bar in bars(run, suite, charge)
    ]
    if verdicts:
        yield _table(verdicts)
    for side in suite.sides:
        if side.error:
            yield f"**{side.name} failed.** {_text(side.error)} (logs/{_text(side.log)})"
        elif len(side.cells) < len(suite.loads):
            yield f"**{side.name} has not been measured at every load.**"
    if suite.check_error:
        yield f"**The replies could not be checked.** {_text(suite.check_error)}"


def _cells(suite: SuiteResult) -> list[dict[str, str]]:
    rows = []
    for load in suite.loads:
        for side in suite.sides:
            if cell := side.cell(load):
                same_k = ratio(side, rival(suite, side), load) if side.role == "ours" else None
                row = {
                    "Load": str(load),
                    "Side": side.name,
                    "Tokens/s": _number(cell.tokens_per_s, ",.0f"),
                    "× best stock": _number(
                        ratio(side, best_stock(suite, side, load), load), ".3f"
                    ),
                    "× stock, same k": _number(same_k, ".3f"),
                    "Round ms": _number(cell.round_ms, ".3f"),
                    "Mean ms": _number(cell.mean_round_ms, ".3f"),
                    "Spread": _number(cell.spread, ".1%"),
                    "Acceptance": _number(cell.acceptance if side.depth else None, ".2f"),
                    "Depth": _depths(cell.depths) if side.auto else "",
                    "Round graph": _number(cell.round_share, ".0%"),
                }
                rows.append(row)
    return rows


def _depths(rounds: dict[int, int]) -> str:
    depth = max(rounds, key=rounds.__getitem__, default=None)
    return "" if depth is None else f"{depth} ({rounds[depth] / sum(rounds.values()):.0%})"


def _categories(suite: SuiteResult) -> list[dict[str, str]]:
    cells = {side.name: cell for side in suite.sides if side.depth and (cell := side.cell(1))}
    categories = next((cell.acceptance_by_category for cell in cells.values()), {})
    return [
        {"Acceptance in": _text(category)}
        | {name: f"{cell.acceptance_by_category[category]:.2f}" for name, cell in cells.items()}
        for category in categories
        if len(categories) > 1
    ]


def _swings(suite: SuiteResult) -> list[dict[str, str]]:
    rows = []
    for side in suite.sides:
        if side.swing:
            row = {"Swinging load": side.name, "Tokens/s": _number(swing_speed(side), ",.0f")}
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
            right = sum(r.gap is not None and r.gap <= run.tie_margin for r in side.replies)
            row = {
                "Side": side.name,
                "Wave": _number(side.wave, "d"),
                "Start-up s": _number(side.startup_s, ".0f"),
                "Memory GiB": _number(side.memory_gib, ".2f"),
                "Logged graph GiB": _number(side.logged_graph_gib, ".2f"),
                "Right replies": "" if gap is None else f"{right} of {len(side.replies)}",
                "Worst gap": _number(gap, ".3f"),
            }
            rows.append(row)
    return rows


def _table(rows: list[dict[str, str]]) -> str:
    columns = [column for column in rows[0] if any(row[column] for row in rows)]
    words = ("Side", "Acceptance in", "Swinging load", "Bar", "Found", "Verdict")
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
