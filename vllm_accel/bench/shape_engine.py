"""A shape's engine, timed round by round in a driver process."""

import sys
from functools import partial
from multiprocessing import Pipe
from typing import Any

from vllm_accel.bench import driver
from vllm_accel.bench.engine import Engine, EngineFailure
from vllm_accel.bench.results import Cell
from vllm_accel.bench.rounds import Round, summarise
from vllm_accel.bench.sides import Side

_WARM_UP_TOKENS = 32


def driver_command(side: Side) -> list[str]:
    return [sys.executable, "-m", driver.__name__, f"--model={side.suite.model}", *side.arguments]


class ShapeEngine(Engine):
    def launch(self) -> None:
        self._turns: dict[int, list[list[Round]]] = {}
        self._connection, theirs = Pipe()
        with theirs:
            variables = {driver.SOCKET_VARIABLE: str(theirs.fileno())}
            self._spawn(driver_command(self.side), [theirs.fileno()], **variables)

    def wait_until_up(self) -> None:
        self._receive(self.settings.start_timeout, "start")
        self._mark_up()

    def warm_up(self) -> None:
        tokens = min(_WARM_UP_TOKENS, self.side.suite.tokens)
        for load in self.side.suite.loads:
            self._call("measure", load, -1, tokens, 0)

    def turns(self, load: int) -> int:
        return self.settings.turns

    def _measure(self, load: int, turn: int) -> None:
        rounds = self._call("measure", load, turn, self.side.suite.tokens, self.settings.seconds)
        if not rounds:
            raise EngineFailure(
                f"It never decoded {load} requests steadily; raise --tokens, or the engine's "
                "--kv-cache-memory-bytes"
            )
        self._turns.setdefault(load, []).append(rounds)

    def _summarise(self, load: int) -> Cell:
        rates = self.side.suite.acceptance[: self.side.depth]
        return summarise(self._turns[load], load, rates)

    def _accel_report(self) -> dict[str, Any]:
        report: dict[str, Any] = self._call("report")
        return report

    def _call(self, method: str, *arguments: Any) -> Any:
        self._connection.send((method, arguments))
        return self._receive(self.settings.seconds + self.settings.timeout, "answer")

    def _receive(self, seconds: float, what: str) -> Any:
        self._await(partial(self._connection.poll, 0.2), seconds, what)
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise EngineFailure("It exited") from error
