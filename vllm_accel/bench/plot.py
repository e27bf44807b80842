"""Draws tokens a second for each suite, case and side."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vllm_accel.bench.compare import best_stock, ratio, stock_sides
from vllm_accel.bench.results import Run, SuiteResult
from vllm_accel.bench.table import SIMULATED, describe
from vllm_accel.bench.workloads import Case

_COLOURS = {"default": "#c8ccd2", "tuned": "#858c96", "ours": "#1f6fd0"}


def draw(runs: Sequence[Run], path: Path) -> None:
    """A row of panels for each workload of a suite that has a result, and a panel for each load."""
    rows = [
        (run, suite, [case for case in suite.cases if case.workload == name])
        for run in runs
        for suite in run.suites
        for name in dict.fromkeys(cell.workload for side in suite.sides for cell in side.cells)
    ]
    if not rows:
        path.unlink(missing_ok=True)
        return
    heights = [1.3 + 0.24 * len(suite.sides) for _, suite, _ in rows]
    width = max(9, 3.4 * max(len(cases) for _, _, cases in rows))
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    strips = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for strip, (run, suite, cases) in zip(strips, rows, strict=True):
        title = f"{suite.name} on {run.device.name}: {describe(suite)}"
        if run.device.simulated:
            title += f"\n{SIMULATED}"
        strip.suptitle(title, fontsize=11, fontweight="bold", parse_math=False)
        panels = strip.subplots(1, len(cases), sharey=True, squeeze=False)[0]
        for panel, case in zip(panels, cases, strict=True):
            _draw_case(panel, suite, case)
        panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def _draw_case(panel: Axes, suite: SuiteResult, case: Case) -> None:
    speeds, labels = [], []
    for side in suite.sides:
        cell = side.cell(case.load, case.workload)
        relative = ratio(side, best_stock(suite, side, case), case)
        speeds.append(cell.tokens_per_s if cell else 0)
        labels.append(f"{relative:.2f}×" if relative else "" if cell else "no result")
    names = [side.name for side in suite.sides]
    drawn = panel.barh(names, speeds, color=[_COLOURS[side.role] for side in suite.sides])
    panel.bar_label(drawn, labels, padding=3, fontsize=8)
    panel.set_xlim(0, 1.2 * max(speeds) or 1)
    legend = "; × best stock" if stock_sides(suite) else ""
    panel.set_xlabel(f"tokens/s, {case}{legend}", fontsize=9)
    panel.tick_params(labelsize=8)
    panel.locator_params(axis="x", nbins=5)
    panel.spines[["top", "right"]].set_visible(False)
