"""A server under serving traffic."""

import json
from collections import Counter
from collections.abc import Sequence

import jsonschema
import numpy as np

from vllm_accel.bench.client import Answer, RequestFailure, send
from vllm_accel.bench.engine import CellFailure, EngineFailure
from vllm_accel.bench.results import Cell, Reply
from vllm_accel.bench.server_engine import ServerEngine, acceptance_length
from vllm_accel.bench.traffic import Traffic, Turn
from vllm_accel.bench.workloads import HISTORY, Case

# Stock's replies only show how large a gap rounding makes, so a few of each cell are enough.
_STOCK_REPLIES = 4
# The reference cannot tell which tokens these allow.
_MASKING = ("response_format", "structured_outputs", "bad_words")


class TrafficEngine(ServerEngine):
    def launch(self) -> None:
        self._answers: dict[Case, list[list[Answer]]] = {}
        self._counted: dict[Case, Counter[str]] = {}
        super().launch()

    @property
    def _traffic(self) -> Traffic:
        assert self.side.suite.traffic is not None
        return self.side.suite.traffic

    def _warm_up(self, case: Case) -> None:
        self._send(self._traffic.warm_up(case), case.load)

    def turns(self, case: Case) -> int:
        return self._traffic.turns

    def _measure(self, case: Case, turn: int) -> None:
        if case.workload == HISTORY:
            self._send(self._traffic.priming(), 1)
        before = self._read_counters()
        answers = self._send(self._traffic.turn(case, turn), case.load)
        self._counted.setdefault(case, Counter()).update(self._read_counters() - before)
        self._answers.setdefault(case, []).append(answers)

    def _send(self, turn: Turn, load: int) -> list[Answer]:
        try:
            return send(self.url + self._traffic.path, turn, load, self.settings.timeout)
        except TimeoutError as error:
            raise EngineFailure(f"It did not answer within {self.settings.timeout:g} s") from error
        except RequestFailure as error:
            raise (CellFailure if self._is_healthy() else EngineFailure)(error) from error

    def _summarise(self, case: Case) -> Cell:
        turns, counted = self._answers.pop(case), self._counted[case]
        answers = [answer for turn in turns for answer in turn]
        speed = _speed(answers, case.load)
        speeds = [_speed(turn, case.load) for turn in turns]
        ttft = [answer.first_s for answer in answers]
        tpot = [(a.last_s - a.first_s) / (a.tokens - 1) for a in answers if a.tokens > 1]
        finished = [a for a in answers if _schema(a) and a.finish_reason == "stop"]
        self._keep_replies(case, answers)
        return Cell(
            workload=case.workload,
            load=case.load,
            tokens_per_s=speed,
            acceptance=acceptance_length(counted),
            mean_round_ms=counted["step_us"] / counted["steps"] / 1e3 if counted["steps"] else None,
            spread=(max(speeds) - min(speeds)) / speed if len(turns) > 1 else None,
            requests=len(answers),
            tokens=sum(answer.tokens for answer in answers),
            ttft_ms=_percentile_ms(ttft, 50),
            ttft_p99_ms=_percentile_ms(ttft, 99),
            tpot_ms=_percentile_ms(tpot, 50),
            tpot_p99_ms=_percentile_ms(tpot, 99),
            preemptions=counted["preemptions"],
            repeated_prompts=self._traffic.repeats(case),
            schema_replies=len(finished),
            schema_errors=[error for answer in finished if (error := _schema_error(answer))],
        )

    def _keep_replies(self, case: Case, answers: Sequence[Answer]) -> None:
        """Keep the replies that the fp32 target can judge."""
        replies = [
            Reply(
                workload=case.workload,
                load=case.load,
                line=answer.request.line,
                settings=answer.request.settings,
                text=answer.text,
                tokens=answer.tokens,
                token_ids=answer.token_ids,
                prompt_token_ids=answer.prompt_token_ids,
                logprobs=answer.logprobs,
            )
            for answer in answers
            if self._traffic.prompts and not any(map(answer.request.settings.get, _MASKING))
        ]
        self.result.replies += replies if self.side.role == "ours" else replies[:_STOCK_REPLIES]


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
