"""Writes the three files of a result."""

from collections.abc import Sequence
from pathlib import Path

from vllm_accel.bench.results import Run, to_json
from vllm_accel.bench.table import render


def write_report(runs: Sequence[Run], folder: Path) -> None:
    write_results(runs, folder)
    from vllm_accel.bench.plot import draw  # It takes seconds, so the figures are saved first.

    draw(runs, folder / "results.png")


def write_results(runs: Sequence[Run], folder: Path) -> None:
    # A kill in the middle of a write must not cost the earlier cells.
    partial = folder / "results.json.partial"
    partial.write_text(to_json(runs), encoding="utf-8")
    partial.replace(folder / "results.json")
    (folder / "results.md").write_text(render(runs), encoding="utf-8")
