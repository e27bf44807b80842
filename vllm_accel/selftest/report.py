"""What the self-test found, as text or JSON."""

import json
import textwrap
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

JSON_VERSION = 1
Status = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float
    message: str
    breaks: str
    avoid: str | None
    details: str  # a failure's traceback, and what the process printed during the check

    def as_text(self) -> str:
        failed = self.status == "failed"
        lines = [f"{'FAILED' if failed else self.status:8}{self.name:52}{self.seconds:6.1f} s"]
        notes: list[str | None] = [" ".join(self.message.split())]
        if failed:
            notes += [f"This breaks: {self.breaks}.", self.avoid and f"To avoid it: {self.avoid}."]
        indent = " " * 8
        lines += [
            textwrap.fill(note, 100, initial_indent=indent, subsequent_indent=indent)
            for note in notes
            if note
        ]
        return "\n".join(lines)


@dataclass
class Report:
    simulated: bool
    devices: int
    installation: list[dict[str, Any]]  # the checks of `doctor` that need no device
    device: str | None = None  # None if none could be opened
    checks: list[Result] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(result.status != "failed" for result in self.checks)

    def as_json(self) -> str:
        return json.dumps({"version": JSON_VERSION, "ok": self.ok, **asdict(self)}, indent=2)

    def summary(self) -> str:
        counts = Counter(result.status for result in self.checks)
        totals = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        where = f" on {self.device}{' (simulated)' * self.simulated}" if self.device else ""
        advice = "" if self.ok else " Attach the output of --json to a bug report."
        return f"{totals}{where}.{advice}"
