"""Draws tokens a second for each suite, load and side."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vllm_accel.bench.compare import best_stock, ratio, stock_sides
from vllm_accel.bench.results import Run, SuiteResult
from vllm_accel.bench.table import SIMULATED, workload

_COLOURS = {"default": "#c8ccd2", "tuned": "#858c96", "ours": "#1f6fd0"}


def draw(runs: Sequence[Run], path: Path) -> None:
    """A row of panels for each suite that has a result, with a panel for each load."""
    rows = [(run, s) for run in runs for s in run.suites if any(side.cells for side in s.sides)]
    if not rows:
        path.unlink(missing_ok=True)
        return
    heights = [1.3 + 0.24 * len(suite.sides) for _, suite in rows]
    width = max(9, 3.4 * max(len(suite.loads) for _, suite in rows))
    figure = Figure(figsize=(width, sum(heights)), layout="constrained")
    strips = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for strip, (run, suite) in zip(strips, rows, strict=True):
        title = f"{suite.name} on {run.device.name}: {suite.method}, {workload(suite)}"
        if run.device.simulated:
            title += f"\n{SIMULATED}"
        strip.suptitle(title, fontsize=11, fontweight="bold", parse_math=False)
        panels = strip.subplots(1, len(suite.loads), sharey=True, squeeze=False)[0]
        for panel, load in zip(panels, suite.loads, strict=True):
            _draw_load(panel, suite, load)
        panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def _draw_load(panel: Axes, suite: SuiteResult, load: int) -> None:
    speeds, labels = [], []
    for side in suite.sides:
        cell, relative = side.cell(load), ratio(side, best_stock(suite, side, load), load)
        speeds.append(cell.tokens_per_s if cell else 0)
        labels.append(f"{relative:.2f}×" if relative else "" if cell else "no result")
    names = [side.name for side in suite.sides]
    drawn = panel.barh(names, speeds, color=[_COLOURS[side.role] for side in suite.sides])
    panel.bar_label(drawn, labels, padding=3, fontsize=8)
    panel.set_xlim(0, 1.2 * max(speeds) or 1)
    legend = "; × best stock" if stock_sides(suite) else ""
    panel.set_xlabel(f"tokens/s at load {load}{legend}", fontsize=9)
    panel.tick_params(labelsize=8)
    panel.locator_params(axis="x", nbins=5)
    panel.spines[["top", "right"]].set_visible(False)
