"""The child processes in which checks run, so that a crash or a hang ends only one check."""

import faulthandler
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from vllm_accel.errors import AccelError
from vllm_accel.selftest.registry import Check, Description, Skipped
from vllm_accel.selftest.report import Status

# A child that hangs prints its stack and exits at the timeout. The parent waits this much longer.
_GRACE_SECONDS = 5
_LOG_BYTES = 8000


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    store: Path  # the file through which the ranks find each other


class Suite(NamedTuple):
    device: str
    checks: list[Check]
    run: Callable[[Check], str | None]
    probe: Callable[[], None]  # raises if this process can run no further check


OpenSuite = Callable[[Rank], AbstractContextManager[Suite]]


class Reply(NamedTuple):
    status: Status
    message: str = ""
    details: str = ""
    usable: bool = True  # whether the process can go on
    descriptions: Sequence[Description] = ()


class Ranks:
    """One process for each device. `started` names the device and its checks, or the failure."""

    def __init__(self, open_suite: OpenSuite, count: int, folder: Path, timeout: float) -> None:
        self._log = folder / "log"
        self._log.touch()
        self._pipes: list[Connection] = []
        self._processes = []
        context = get_context("spawn")
        for index in range(count):
            ours, theirs = context.Pipe()
            rank = Rank(index, count, folder / "store")
            arguments = (open_suite, rank, theirs, self._log, timeout)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        self.started = self._collect(timeout)

    def run(self, name: str, timeout: float) -> Reply:
        self._log.write_bytes(b"")
        for pipe in self._pipes:
            with suppress(OSError):  # `_collect` reports a process that has died
                pipe.send((name, timeout))
        return self._collect(timeout)

    def close(self) -> None:
        """A process ends when its pipe closes, unless it hangs."""
        for pipe in self._pipes:
            pipe.close()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in self._processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join(_GRACE_SECONDS)

    def _collect(self, timeout: float) -> Reply:
        """The first failure of any rank, or else the last reply."""
        start, waiting = time.monotonic(), list(self._pipes)
        hung = Reply("failed", f"It did not end within {timeout:g} s (--timeout).", usable=False)
        while waiting:
            ready: list[Any] = wait(waiting, start + timeout + _GRACE_SECONDS - time.monotonic())
            if not ready:
                return self._with_log(hung)
            waiting.remove(ready[0])
            index = self._pipes.index(ready[0])
            try:
                reply: Reply = ready[0].recv()
            except (EOFError, OSError):
                reply = hung if time.monotonic() - start >= timeout else self._crash(index)
            if reply.status == "failed":
                if len(self._pipes) > 1:  # the others may be waiting for this rank
                    reply = reply._replace(message=f"Rank {index}: {reply.message}", usable=False)
                return self._with_log(reply)
        return reply

    def _crash(self, index: int) -> Reply:
        self._processes[index].join(_GRACE_SECONDS)
        code = self._processes[index].exitcode or 0
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
        return Reply("failed", f"The process ended with {how}.", usable=False)

    def _with_log(self, reply: Reply) -> Reply:
        printed = self._log.read_bytes()[:_LOG_BYTES].decode(errors="replace")
        return reply._replace(details=reply.details + printed)


def _serve(open_suite: OpenSuite, rank: Rank, pipe: Connection, log: Path, timeout: float) -> None:
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    faulthandler.enable()
    faulthandler.dump_traceback_later(timeout, exit=True)
    try:
        with open_suite(rank) as suite:
            checks = {check.description.name: check for check in suite.checks}
            descriptions = [check.description for check in checks.values()]
            reply = Reply("passed", suite.device, descriptions=descriptions)
            while True:
                faulthandler.cancel_dump_traceback_later()
                sys.stdout.flush()
                pipe.send(reply)
                name, timeout = pipe.recv()
                faulthandler.dump_traceback_later(timeout, exit=True)
                reply = _run(suite, checks[name])
    except (EOFError, BrokenPipeError):  # the parent has gone
        pass
    except Exception as error:
        pipe.send(_failure(error)._replace(usable=False))


def _run(suite: Suite, check: Check) -> Reply:
    try:
        return Reply("passed", suite.run(check) or "")
    except Skipped as reason:
        return Reply("skipped", str(reason))
    except Exception as error:
        failure = _failure(error)
    try:
        suite.probe()
    except Exception:
        return failure._replace(usable=False)
    return failure


def _failure(error: Exception) -> Reply:
    is_ours = isinstance(error, (AccelError, AssertionError)) and str(error)
    cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
    cases = [f"({note})" for note in getattr(error, "__notes__", ())]
    message = " ".join([cause[:600].strip(), *cases])
    return Reply("failed", message, "".join(traceback.format_exception(error)))
