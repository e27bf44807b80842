"""Turns one engine's answers and counters into the figures of a cell."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import jsonschema
import numpy as np

from vllm_accel.bench.client import Answer
from vllm_accel.bench.results import Cell
from vllm_accel.bench.workloads import Case

# The fallback reason of a step that holds a prompt.
_PREFILL = "prefill"


class Tally:
    def __init__(self) -> None:
        self.turns: list[list[Answer]] = []
        # vLLM's counters, for each category of prompt.
        self.counted: dict[str, Counter[str]] = {}
        # For ours: steps by the way that they went, by fallback reason, and by depth.
        self._steps: dict[str, Counter[str]] = defaultdict(Counter)

    @property
    def answers(self) -> list[Answer]:
        return [answer for turn in self.turns for answer in turn]

    def add_steps(self, first_report: dict[str, Any], last_report: dict[str, Any]) -> None:
        before = _step_counts(first_report)
        for kind, counts in _step_counts(last_report).items():
            self._steps[kind].update(counts - before[kind])

    def to_cell(self, case: Case) -> Cell:
        answers, counted = self.answers, sum(self.counted.values(), Counter())
        speed = _speed(answers, case.load)
        speeds = [_speed(turn, case.load) for turn in self.turns]
        ttft = [answer.first_s for answer in answers]
        tpot = [(a.last_s - a.first_s) / (a.tokens - 1) for a in answers if a.tokens > 1]
        finished = [a for a in answers if _schema(a) and a.finish_reason == "stop"]
        ways, fallbacks = self._steps["ways"], self._steps["fallbacks"]
        decode_steps = ways.total() - fallbacks[_PREFILL]
        return Cell(
            workload=case.workload,
            load=case.load,
            tokens_per_s=speed,
            acceptance=_acceptance_length(counted),
            acceptance_by_category={k: _acceptance_length(c) for k, c in self.counted.items()},
            mean_round_ms=counted["step_us"] / counted["steps"] / 1e3 if counted["steps"] else None,
            spread=(max(speeds) - min(speeds)) / speed if len(speeds) > 1 else None,
            depths={int(depth): steps for depth, steps in self._steps["depths"].items()},
            round_share=ways["round"] / ways.total() if ways else None,
            fast_path_share=ways["round"] / decode_steps if decode_steps else None,
            fallbacks=dict(fallbacks),
            requests=len(answers),
            tokens=sum(answer.tokens for answer in answers),
            ttft_ms=_percentile_ms(ttft, 50),
            ttft_p99_ms=_percentile_ms(ttft, 99),
            tpot_ms=_percentile_ms(tpot, 50),
            tpot_p99_ms=_percentile_ms(tpot, 99),
            preemptions=counted["preemptions"],
            schema_replies=len(finished),
            schema_errors=[error for answer in finished if (error := _schema_error(answer))],
        )


def _step_counts(report: dict[str, Any]) -> dict[str, Counter[str]]:
    rounds, passes = (report["steps"].get(role, {}) for role in ("round", "target"))
    # A piecewise round leaves its graphs for vLLM's sampler, so it counts with the rest.
    whole = rounds.get("full", 0)
    return {
        "ways": Counter(round=whole, other=sum(rounds.values()) - whole + sum(passes.values())),
        "fallbacks": Counter(report["fallbacks"]),
        "depths": Counter(report["depths"]),
    }


def _acceptance_length(counted: Counter[str]) -> float:
    """Tokens a round: the accepted drafts, and the target's own."""
    return 1 + counted["accepted"] / max(counted["drafts"], 1)


def _speed(answers: Sequence[Answer], load: int) -> float:
    """Tokens a second. Each request had the full load beside it, so it stands for all of them."""
    return load * sum(answer.tokens for answer in answers) / sum(a.last_s for a in answers)


def _percentile_ms(seconds: Sequence[float], percent: int) -> float | None:
    return 1e3 * float(np.percentile(seconds, percent)) if seconds else None


def _schema(answer: Answer) -> dict[str, object] | None:
    response_format = answer.request.settings.get("response_format") or {}
    return response_format.get("json_schema", {}).get("schema")


def _schema_error(answer: Answer) -> str | None:
    try:
        jsonschema.validate(json.loads(answer.text), _schema(answer))
    except (ValueError, jsonschema.ValidationError) as error:
        return f"{str(error).splitlines()[0]}, in {answer.text!r}"
    return None
