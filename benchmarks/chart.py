"""Draws docs/speed.svg from the README's table of speeds: python benchmarks/chart.py"""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
ROW = re.compile(r"^\| ([^|]+) \| [^|]+ \| ([\d.]+)× \| ([\d.]+)× \|", re.MULTILINE)
LOADS = (("1 request", "#1f6fd0", -0.2), ("8 requests", "#9cc3ee", 0.2))


def main() -> None:
    names, *columns = zip(*ROW.findall((ROOT / "README.md").read_text("utf-8")), strict=True)
    figure = Figure(figsize=(8, 1 + 0.42 * len(names)), layout="constrained")
    axes = figure.subplots()
    for column, (label, colour, offset) in zip(columns, LOADS, strict=True):
        places = [row + offset for row in range(len(names))]
        bars = axes.barh(places, list(map(float, column)), height=0.4, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio}×" for ratio in column], padding=3, fontsize=8)
    axes.axvline(1, color="#555555", linewidth=1, linestyle="--")
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_xlabel("Tokens a second, where the best of stock vLLM is 1", fontsize=9)
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    # The same table then gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
