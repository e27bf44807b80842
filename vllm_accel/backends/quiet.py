"""Lets an engine time itself undisturbed while `vllm-accel bench` starts others beside it."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

SOCKET_VARIABLE = "ACCEL_BENCH_SOCKET"


@contextmanager
def quiet_device() -> Iterator[None]:
    """Under `bench`, the other engines are paused for as long as this block is connected."""
    if not (path := os.getenv(SOCKET_VARIABLE)):
        yield
        return
    with socket.socket(socket.AF_UNIX) as connection:
        # Once all engines are up, nobody listens and nobody needs to be paused.
        with suppress(ConnectionError):
            connection.connect(path)
            connection.recv(1)
        yield
