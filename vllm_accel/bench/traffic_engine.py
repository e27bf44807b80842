"""Sends a server its turns of traffic, and keeps what they measured."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from vllm_accel.bench.client import Answer, RequestFailure, send
from vllm_accel.bench.results import Cell, Reply, TouchedExperts
from vllm_accel.bench.server_engine import EngineFailure, ServerEngine, Settings
from vllm_accel.bench.sides import Side
from vllm_accel.bench.tally import Tally
from vllm_accel.bench.traffic import Turn
from vllm_accel.bench.workloads import HISTORY, Case

# Stock's replies only show how large a gap rounding makes, so a few of each cell are enough.
_STOCK_REPLIES = 4
# The reference cannot tell which tokens these allow.
_MASKING = ("response_format", "structured_outputs", "bad_words")


class CellFailure(Exception):
    """One cell is lost. Its engine goes on."""


class TrafficEngine(ServerEngine):
    def __init__(self, side: Side, settings: Settings, log: Path, scratch: Path) -> None:
        super().__init__(side, settings, log, scratch)
        self._traffic = side.suite.traffic
        self._tallies: dict[Case, Tally] = defaultdict(Tally)

    def warm_up(self) -> None:
        for case in self.side.cases:
            # A case that is refused now is refused again in its turn, and reported then.
            with suppress(CellFailure):
                self._send(self._traffic.warm_up(case), case.load)

    def take_turn(self, case: Case, number: int) -> None:
        if case.workload == HISTORY:
            self._send(self._traffic.priming(), 1)
        tally, turn = self._tallies[case], self._traffic.turn(case, number)
        first_report = self._accel_report() if self.side.role == "ours" else None
        # One request at a time, the engine's counters tell the categories' acceptance apart.
        parts = turn.by_category() if case.load == 1 else {"all": turn}
        answers, counters = [], self._read_counters()
        for category, part in parts.items():
            answers += self._send(part, case.load)
            before, counters = counters, self._read_counters()
            tally.counted.setdefault(category, Counter()).update(counters - before)
        tally.turns.append(answers)
        if first_report is not None:
            self.result.report = self._accel_report()
            tally.add_steps(first_report, self.result.report)

    def finish(self, case: Case) -> Cell:
        """Record the cell whose turns are done."""
        tally = self._tallies.pop(case)
        cell = tally.to_cell(case)
        cell.repeated_prompts = self._traffic.repeats(case)
        self.result.cells.append(cell)
        if self._traffic.prompts:
            self._keep_replies(case, tally.answers)
        return cell

    def count_experts(self) -> None:
        """Add to each cell. It leaves the engine with no graphs, so nothing may be timed after."""
        try:
            self._call_worker("bench_count_experts")
            for cell in self.result.cells:
                self._send(self._traffic.one_batch(Case(cell.workload, cell.load)), cell.load)
                if means := self._call_worker("bench_take_experts"):
                    cell.touched = TouchedExperts(**means)
        except (CellFailure, EngineFailure) as error:  # Its times stand all the same.
            self.result.count_error = str(error)

    def _send(self, turn: Turn, load: int) -> list[Answer]:
        try:
            return send(self.url + self._traffic.path, turn, load, self.settings.timeout)
        except TimeoutError as error:
            raise EngineFailure(f"It did not answer within {self.settings.timeout:g} s") from error
        except RequestFailure as error:
            if self._is_healthy():
                raise CellFailure(error) from error
            raise EngineFailure(error) from error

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
            if not any(map(answer.request.settings.get, _MASKING))
        ]
        self.result.replies += replies if self.side.role == "ours" else replies[:_STOCK_REPLIES]
