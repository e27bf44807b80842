"""What the kinds of engine under test have in common."""

import os
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_accel.bench.process import ProcessGroup, cause_in
from vllm_accel.bench.results import Cell, SideResult
from vllm_accel.bench.sides import Side
from vllm_accel.bench.workloads import Case
from vllm_accel.platform.selection import DEVICE_VARIABLE

# The fallback reason of a step that holds a prompt.
_PREFILL = "prefill"
_GRAPH_LINE = re.compile(r"(?:Graph capturing finished in .*,|the fast path) took (-?[\d.]+) GiB")


class EngineFailure(Exception):
    """One engine is lost. The others go on."""


class CellFailure(Exception):
    """One cell is lost. Its engine goes on."""


@dataclass(frozen=True)
class Settings:
    device: str
    # Each steady cell of a shape is measured in `turns` turns of `seconds`.
    turns: int
    seconds: float
    phase_seconds: float
    start_timeout: float
    timeout: float
    tie_margin: float
    # Seconds between the launches of engines that time themselves as they start.
    stagger: float
    # No cell begins later than this many seconds into the run.
    time_limit: float


class Engine(ABC):
    def __init__(self, side: Side, settings: Settings, log: Path, scratch: Path) -> None:
        self.side, self.settings, self._log, self._scratch = side, settings, log, scratch
        self.result = SideResult(
            name=side.name,
            role=side.role,
            depth=side.depth,
            auto=side.auto,
            variant=side.variant,
            drafter=side.has_drafter,
            base=side.base,
            brief=side.brief,
            log=log.name,
        )
        self._group: ProcessGroup | None = None
        # For ours: what `accel_report` counted during a case's turns.
        self._reported: dict[Case, dict[str, Counter[str]]] = {}

    @abstractmethod
    def launch(self) -> None: ...

    @abstractmethod
    def wait_until_up(self) -> None: ...

    @abstractmethod
    def _warm_up(self, case: Case) -> None: ...

    @abstractmethod
    def turns(self, case: Case) -> int: ...

    @abstractmethod
    def _measure(self, case: Case, turn: int) -> None: ...

    @abstractmethod
    def _summarise(self, case: Case) -> Cell: ...

    @abstractmethod
    def _accel_report(self) -> dict[str, Any]: ...

    def warm_up(self) -> None:
        for case in self.side.cases:
            # A case that is refused now is refused again in its turn, and reported then.
            with suppress(CellFailure):
                self._warm_up(case)

    def take_turn(self, case: Case, turn: int) -> None:
        if self.side.role != "ours":
            self._measure(case, turn)
            return
        before = _counts(self._accel_report())
        self._measure(case, turn)
        self.result.report = self._accel_report()
        totals = self._reported.setdefault(case, {})
        for kind, counts in _counts(self.result.report).items():
            totals.setdefault(kind, Counter()).update(counts - before[kind])

    def finish(self, case: Case) -> Cell:
        """Record the cell whose turns are done."""
        cell = self._summarise(case)
        if (totals := self._reported.get(case)) and (steps := totals["steps"]):
            cell.round_share = steps["round"] / steps.total()
            cell.fallbacks = dict(totals["fallbacks"])
            if decode_steps := steps.total() - totals["fallbacks"][_PREFILL]:
                cell.fast_path_share = steps["round"] / decode_steps
            cell.depths = cell.depths or {int(d): n for d, n in totals["depths"].items()}
        self.result.cells.append(cell)
        return cell

    def fail(self, error: Exception) -> None:
        self.kill()
        self.wait()
        cause = cause_in(self._read_log())
        self.result.error = f"{error}" + (f". Its log says: {cause}" if cause else "")

    def kill(self) -> None:
        if self._group is not None:
            self._group.kill()

    def wait(self) -> None:
        if self._group is not None:
            self._group.wait()

    def _spawn(self, command: Sequence[str], fds: Sequence[int] = (), **variables: str) -> None:
        home = os.getenv("XDG_CACHE_HOME", Path.home() / ".cache")
        shared = Path(os.getenv("VLLM_CACHE_ROOT", Path(home, "vllm"))).expanduser().absolute()
        # Every engine compiles its model itself: in a common cache they would overwrite each
        # other's files, and the later one would start sooner. They do share vLLM's notes on
        # model classes, and Triton's kernels.
        (shared / "modelinfos").mkdir(parents=True, exist_ok=True)
        self._scratch.mkdir(parents=True)
        (self._scratch / "modelinfos").symlink_to(shared / "modelinfos")
        variables |= {
            "VLLM_CACHE_ROOT": str(self._scratch),
            "VLLM_RPC_BASE_PATH": str(self._scratch),
            "TRITON_CACHE_DIR": os.getenv("TRITON_CACHE_DIR", str(shared / "bench-triton")),
            "VLLM_NO_USAGE_STATS": "1",
            "PYTHONUNBUFFERED": "1",
        }
        ours = self.side.role == "ours"
        variables["VLLM_PLUGINS"] = "accel" if ours else ""
        if ours:
            variables[DEVICE_VARIABLE] = self.settings.device
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("VLLM_API_KEY", DEVICE_VARIABLE)
        }
        self.result.command, self.result.environment = list(command), variables
        self._launched = time.monotonic()
        self._group = ProcessGroup(command, inherited | variables, self._log, fds)

    def _await(self, is_done: Callable[[], bool], seconds: float, what: str) -> None:
        """Poll `is_done`, which should block for a moment, while the engine lives."""
        assert self._group is not None
        deadline = time.monotonic() + seconds
        while not is_done():
            if (status := self._group.main.poll()) is not None:
                raise EngineFailure(f"It exited with status {status}")
            if time.monotonic() > deadline:
                raise EngineFailure(f"It did not {what} within {seconds:g} s")

    def _mark_up(self) -> None:
        self.result.startup_s = time.monotonic() - self._launched
        if sizes := _GRAPH_LINE.findall(self._read_log()):
            self.result.logged_graph_gib = sum(map(float, sizes))

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""


def _counts(report: dict[str, Any]) -> dict[str, Counter[str]]:
    """Steps by the way that they went, by fallback reason, and by depth."""
    rounds, passes = (report["steps"].get(role, {}) for role in ("round", "target"))
    # A piecewise round leaves its graphs for vLLM's sampler, so it counts with the rest.
    whole = rounds.get("full", 0)
    steps = {"round": whole, "other": sum(rounds.values()) - whole + sum(passes.values())}
    return {
        "steps": Counter(steps),
        "fallbacks": Counter(report["fallbacks"]),
        "depths": Counter(report["depths"]),
    }
