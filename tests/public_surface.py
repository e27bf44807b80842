"""Reads the Python names that docs/public-surface.md promises."""

import re
from pathlib import Path
from pkgutil import resolve_name

PAGE = (Path(__file__).parents[1] / "docs/public-surface.md").read_text(encoding="utf-8")


def row(kind):
    """The names in backticks in one row of the page's table."""
    (line,) = [line for line in PAGE.splitlines() if line.startswith(f"| {kind}")]
    return re.findall(r"`([^`]+)`", line.split("|")[2])


PATHS = [name for name in row("Python") if name.startswith("vllm_accel.")]
PATHS += [f"vllm_accel.{name}" for name in row("Import paths")]
NEED_AN_NPU = [path for path in PATHS if ".npu." in path]
NEED_A_GPU = [path for path in PATHS if ".cuda." in path]


def check_imports(path):
    assert resolve_name(path).__name__.rpartition(".")[2] == path.rpartition(".")[2]
