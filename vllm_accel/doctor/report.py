"""What the doctor found, as text or JSON."""

import json
import textwrap
from dataclasses import asdict, dataclass, field
from typing import Literal

JSON_VERSION = 1


@dataclass(frozen=True)
class Check:
    name: str
    # `note` is a fact that may be fine, such as a missing GPU on an NPU host.
    status: Literal["ok", "note", "warning", "error"]
    message: str  # with the hint, where there is something to mend


@dataclass(frozen=True)
class Verdict:
    """Whether an engine would get one of our gains."""

    name: str
    state: Literal["on", "off", "start-up"]
    reason: str | None = None
    cure: str | None = None  # the change that would turn it on

    def __str__(self) -> str:
        if self.state == "off":
            return f"off: {self.reason}. {self.cure}"
        return "on" if self.state == "on" else f"decided at start-up: {self.reason}."


@dataclass(frozen=True)
class Suggestion:
    adds: list[str]  # the names of gains
    flag: str  # as a shell reads it


@dataclass(frozen=True)
class Plan:
    model: str
    graph_mode: str
    method: str | None
    depths: list[int]
    drafter: str | None
    max_num_seqs: int
    decode_requests: list[int]
    max_decode_tokens: int
    mixed_tokens: list[int]
    graphs_at_most: int
    graph_limit: int | None

    def rows(self) -> dict[str, str]:
        def listed(sizes: list[int]) -> str:
            return ", ".join(map(str, sizes))

        decode = f"{listed(self.decode_requests)} requests, up to {self.max_decode_tokens} tokens"
        limit = f"; the device holds {self.graph_limit}" if self.graph_limit else ""
        return {
            "graph mode": self.graph_mode,
            "speculation": f"{self.method}, k = {listed(self.depths)}" if self.method else "off",
            "drafter": self.drafter or "none",
            "max_num_seqs": str(self.max_num_seqs),
            "decode batches": decode if self.decode_requests else "no full graphs",
            "other steps": f"{listed(self.mixed_tokens)} tokens" if self.mixed_tokens else "eager",
            "graphs": f"at most {self.graphs_at_most}{limit}",
        }


@dataclass
class Report:
    checks: list[Check] = field(default_factory=list)
    plan: Plan | None = None
    gains: list[Verdict] = field(default_factory=list)
    suggestion: Suggestion | None = None

    @property
    def ok(self) -> bool:
        return all(check.status != "error" for check in self.checks)

    def as_json(self) -> str:
        return json.dumps({"version": JSON_VERSION, "ok": self.ok, **asdict(self)}, indent=2)

    def as_text(self) -> str:
        lines = [_row(f"{check.status:8}{check.name}", check.message) for check in self.checks]
        if self.plan is not None:
            lines += ["", f"Capture plan for {self.plan.model}"]
            lines += [_row(f"  {name}", value) for name, value in self.plan.rows().items()]
        if self.gains:
            lines += ["", "Gains", *(_row(f"  {gain.name}", str(gain)) for gain in self.gains)]
        if self.suggestion is not None:
            adds = ", ".join(self.suggestion.adds)
            lines += ["", f"`auto` would add {adds}. In place of your speculative flags, give:"]
            lines.append(f"  {self.suggestion.flag}")
        return "\n".join(lines)


def _row(label: str, text: str) -> str:
    return textwrap.fill(
        text,
        width=100,
        initial_indent=f"{label:23} ",
        subsequent_indent=" " * 24,
        break_long_words=False,
        break_on_hyphens=False,
    )
