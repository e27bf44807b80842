"""A shape's engine in steady greedy decoding, timed round by round in a driver process."""

import sys
from functools import partial
from multiprocessing import Pipe
from typing import Any

from vllm_accel.bench.engine import Engine, EngineFailure
from vllm_accel.bench.results import Cell
from vllm_accel.bench.rounds import Round, Step, steady_rounds, summarise, summarise_phase
from vllm_accel.bench.sides import Side
from vllm_accel.bench.workloads import Case

_WARM_UP_TOKENS = 32


def driver_command(side: Side) -> list[str]:
    driver = [sys.executable, "-m", "vllm_accel.bench.driver"]
    return [*driver, f"--model={side.suite.model}", *side.arguments]


class ShapeEngine(Engine):
    def launch(self) -> None:
        self._turns: dict[int, list[list[Round]]] = {}
        self._connection, theirs = Pipe()
        with theirs:
            fd = theirs.fileno()
            self._spawn(driver_command(self.side), [fd], BENCH_SOCKET=str(fd))

    def wait_until_up(self) -> None:
        self._receive(self.settings.start_timeout, "start")
        self._mark_up()

    def _warm_up(self, case: Case) -> None:
        self._call("run", case.load, "warm-up", min(_WARM_UP_TOKENS, self.side.suite.tokens), 0)

    def turns(self, case: Case) -> int:
        return self.settings.turns

    def swing(self) -> None:
        """Go from the least load to the greatest and back, twice."""
        loads = self.side.suite.loads
        phases = []
        for index, load in enumerate((min(loads), max(loads)) * 2):
            passes = self._run(load, f"phase {index}", self.settings.phase_seconds)
            phases.append(summarise_phase(passes, load))
        self.result.swing = phases

    def _measure(self, case: Case, turn: int) -> None:
        load = case.load
        passes = self._run(load, f"turn {turn}", self.settings.seconds)
        rounds = [one for steps in passes for one in steady_rounds(steps, load)]
        self._turns.setdefault(load, []).append(rounds)

    def _run(self, load: int, seed: str, seconds: float) -> list[list[Step]]:
        tokens = self.side.suite.tokens
        passes: list[list[Step]] = self._call("run", load, seed, tokens, seconds, lasts=seconds)
        if not any(steady_rounds(steps, load) for steps in passes):
            raise EngineFailure(
                f"It never decoded {load} requests steadily; raise --tokens, or the engine's "
                "--kv-cache-memory-bytes"
            )
        return passes

    def _summarise(self, case: Case) -> Cell:
        return summarise(self._turns[case.load], case.load, self.side.acceptance)

    def _accel_report(self) -> dict[str, Any]:
        report: dict[str, Any] = self._call("report")
        return report

    def _call(self, method: str, *arguments: Any, lasts: float = 0) -> Any:
        self._connection.send((method, arguments))
        return self._receive(lasts + self.settings.timeout, "answer")

    def _receive(self, seconds: float, what: str) -> Any:
        self._await(partial(self._connection.poll, 0.2), seconds, what)
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise EngineFailure("It exited") from error
