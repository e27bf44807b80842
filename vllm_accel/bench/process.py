"""An engine's processes, which cannot outlive this one."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_EXIT_SECONDS = 30
_EXCEPTION = re.compile(r"(?:^|\] |\) )((?:\w+\.)*\w*(?:Error|Exception)\b(?:: .*)?)$")
# From argparse, and from pydantic, which puts the reason below its exception.
_USAGE_ERROR = re.compile(r"(?:^\S+(?: \w+)?: error:|  Value error,) (.*?)(?: \[type=.*)?$")
# vLLM and torch log these and carry on, or only point at the real cause.
_NOT_A_CAUSE = re.compile(r"\bWARNING\b|torchcodec|EngineDeadError|core initialization failed")


class ProcessGroup:
    """A command with all its descendants. Their output goes to `log`."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: Path) -> None:
        self.paused_s = 0.0
        # The group's leader waits for our end of a pipe to close, which even SIGKILL does,
        # and then kills the group.
        self._guard = subprocess.Popen(
            ["sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0"],
            stdin=subprocess.PIPE,
            process_group=0,
        )
        with log.open("wb") as output:
            self.main = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
            )

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            self._signal(signal.SIGSTOP)
            if self._guard.returncode is None:  # The leader must still see the pipe close.
                with suppress(ProcessLookupError):
                    os.kill(self._guard.pid, signal.SIGCONT)
            yield
        finally:
            self.paused_s += time.monotonic() - began
            self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        # Until the leader is reaped, nobody else can get the group's id.
        if self._guard.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, number)

    def wait(self) -> None:
        """After `kill`, wait until every process has let go of the device."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._guard.returncode is None and self._is_alive() and time.monotonic() < deadline:
            time.sleep(0.02)
        self._guard.communicate()
        self.main.poll()

    def _is_alive(self) -> bool:
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.Error):
                if os.getpgid(process.pid) == self._guard.pid and (
                    process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
                ):
                    return True
        return False


def cause_in(log: str) -> str | None:
    """The error behind a failure. The last lines of vLLM's log only say that the engine died."""
    lines = re.sub(r"\x1b\[[\d;]*m", "", log).splitlines()
    # The core's traceback starts with the root cause. Without one, the last error was the fatal.
    from_core = [line for line in lines if "EngineCore" in line and " ERROR " in line]
    for line in from_core + lines[::-1]:
        found = _EXCEPTION.search(line) or _USAGE_ERROR.search(line)
        if found and not _NOT_A_CAUSE.search(line):
            return found[1][:500]
    return None
