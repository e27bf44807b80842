"""The processes of one communicator, connected over loopback. Rank 0 is the hub.

Before any data moves, every rank says what it is doing and the hub compares. So a mismatch, or
a rank that died or never came, is an error on every rank that is still there.
"""

import os
import secrets
import socket
import time
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from vllm_accel.simulator.errors import SimulatorError

_LOOPBACK = "127.0.0.1"
# HCCL's own variables, in seconds. Its default for the second is half an hour.
_TIMEOUTS = {"HCCL_CONNECT_TIMEOUT": 120, "HCCL_EXEC_TIMEOUT": 300}
# The other ranks wait this much longer than the hub, whose report says more.
_GRACE_S = 2

_listeners: dict[str, socket.socket] = {}


def open_hub() -> str:
    """The address that rank 0 hands to the others."""
    listener = socket.create_server((_LOOPBACK, 0))
    address = f"{listener.getsockname()[1]} {secrets.token_hex(8)}"
    _listeners[address] = listener
    return address


class Peers:
    def __init__(self, address: str, rank: int, size: int, device: int) -> None:
        """Returns when all `size` ranks have joined. `device` is this one's physical NPU."""
        self.rank, self.size = rank, size
        self.failure: str | None = None
        self._links: dict[int, Connection] = {}
        self._done = 0
        limit = _Limit("HCCL_CONNECT_TIMEOUT", rank)
        if rank == 0:
            self._announce(self._admit(address, device, limit))
            return
        try:
            self._links[0] = _link(socket.create_connection((_LOOPBACK, int(address.split()[0]))))
        except OSError:
            raise SimulatorError("HCCL: rank 0 died, or gave up waiting for this rank.") from None
        self._send(0, f"{address},{rank},{device}".encode())
        self._obey(limit)

    def is_awaited(self) -> bool:
        """Whether another rank has begun an exchange, or gone."""
        return bool(self._links and wait(list(self._links.values()), timeout=0))

    def exchange(self, call: str, data: bytes) -> bytes:
        """Every rank's `data`, in order. All must give the same `call`, which fixes its size."""
        if self.failure is not None:
            raise SimulatorError(f"The communicator failed earlier. {self.failure}")
        self._done += 1
        try:
            return self._lead(call, data) if self.rank == 0 else self._follow(call, data)
        except SimulatorError as error:
            self.failure = f"{error} Rank {self.rank} was in collective {self._done}, {call}."
            raise SimulatorError(self.failure) from None

    def _lead(self, call: str, data: bytes) -> bytes:
        limit = _Limit("HCCL_EXEC_TIMEOUT", self.rank)
        try:
            for rank in self._links:
                self._send(rank, b"")  # for `is_awaited`
            calls = {0: call} | {rank: self._receive(rank, limit).decode() for rank in self._links}
            fault = "" if len(set(calls.values())) == 1 else _disagreement(calls)
        except SimulatorError as error:
            fault = str(error)
        self._announce(fault)
        gathered = b"".join([data, *(self._receive(rank, limit) for rank in sorted(self._links))])
        for rank in self._links:
            self._send(rank, gathered)
        return gathered

    def _follow(self, call: str, data: bytes) -> bytes:
        limit = _Limit("HCCL_EXEC_TIMEOUT", self.rank)
        self._send(0, call.encode())
        self._receive(0, limit)
        self._obey(limit)
        self._send(0, data)
        return self._receive(0, limit)

    def _admit(self, address: str, device: int, limit: "_Limit") -> str:
        """Links up with every other rank. Returns what went wrong, if anything did."""
        devices = {0: device}
        with _listeners.pop(address) as listener:
            while len(devices) < self.size:
                if not wait([listener], limit.remaining()):
                    return limit.blame(min(set(range(self.size)) - set(devices)))
                link = _link(listener.accept()[0])
                with suppress(EOFError, OSError, ValueError):  # not one of ours
                    hello = link.recv_bytes(256) if link.poll(limit.remaining()) else b""
                    known, rank, theirs = hello.decode().split(",")
                    if known == address:
                        self._links[int(rank)], devices[int(rank)] = link, int(theirs)
        if len(set(devices.values())) < self.size:
            places = ", ".join(
                f"rank {rank} is on NPU {on}" for rank, on in sorted(devices.items())
            )
            return f"HCCL: each rank needs a device of its own, but {places}."
        return ""

    def _announce(self, fault: str) -> None:
        for rank in self._links:
            self._send(rank, fault.encode())
        if fault:
            raise SimulatorError(fault)

    def _obey(self, limit: "_Limit") -> None:
        if fault := self._receive(0, limit):
            raise SimulatorError(fault.decode())

    def _send(self, rank: int, message: bytes) -> None:
        with suppress(OSError):  # the next `_receive` finds that it died
            self._links[rank].send_bytes(message)

    def _receive(self, rank: int, limit: "_Limit") -> bytes:
        try:
            if not self._links[rank].poll(limit.remaining()):
                raise SimulatorError(limit.blame(rank))
            return self._links[rank].recv_bytes()
        except (EOFError, OSError):
            raise SimulatorError(f"HCCL: rank {rank} died.") from None


class _Limit:
    def __init__(self, variable: str, rank: int) -> None:
        text = os.getenv(variable, str(_TIMEOUTS[variable]))
        if not text.isdecimal():
            raise SimulatorError(f"{variable} must be a whole number of seconds, not {text!r}.")
        self._setting = f"{variable}={text}"
        self._end = time.monotonic() + int(text) + _GRACE_S * (rank > 0) if int(text) else None

    def remaining(self) -> float | None:
        """None for no limit, which HCCL writes as 0."""
        return None if self._end is None else max(self._end - time.monotonic(), 0)

    def blame(self, rank: int) -> str:
        return f"HCCL: rank {rank} never came ({self._setting} seconds)."


def _link(connected: socket.socket) -> Connection:
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())


def _disagreement(calls: dict[int, str]) -> str:
    each = "; ".join(f"rank {rank} runs {call}" for rank, call in sorted(calls.items()))
    return f"HCCL: the ranks disagree: {each}."
