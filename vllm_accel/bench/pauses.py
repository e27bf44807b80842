"""Pauses the other starting engines while one times itself, in `backends.quiet.quiet_device`."""

import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from vllm_accel.bench.server_engine import ServerEngine

# An engine that hangs while it times itself must not hold up the others.
_LONGEST_PAUSE_SECONDS = 60


class Pauses:
    def __init__(self, engines: Sequence[ServerEngine]) -> None:
        self._engines = {socket.socket(socket.AF_UNIX): engine for engine in engines}
        for listener, engine in self._engines.items():
            listener.bind(str(engine.quiet_socket))
            listener.listen()

    def grant(self, wait_seconds: float) -> None:
        """If an engine asks within this time, keep the others still until it is done."""
        asking, _, _ = select.select(self._engines, [], [], wait_seconds)
        if not asking:
            return
        with ExitStack() as paused:
            for listener, engine in self._engines.items():
                if listener is not asking[0] and engine.processes and not engine.result.startup_s:
                    paused.enter_context(engine.processes.paused())
            _wait_for_ranks(asking[0])

    def close(self) -> None:
        for listener in self._engines:
            listener.close()


def _wait_for_ranks(listener: socket.socket) -> None:
    """Answer each rank of one engine, and return once none is connected."""
    deadline = time.monotonic() + _LONGEST_PAUSE_SECONDS
    ranks: list[socket.socket] = []
    with ExitStack() as connections:
        while (seconds := deadline - time.monotonic()) > 0:
            for ready in select.select([listener, *ranks], [], [], seconds)[0]:
                if ready is listener:
                    ranks.append(connections.enter_context(listener.accept()[0]))
                    with suppress(ConnectionError):
                        ranks[-1].send(b".")
                else:
                    ranks.remove(ready)
            if not ranks:
                return
