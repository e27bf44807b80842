"""Lets a test observe and steer the simulated device, from inside a simulated process.

Counters and settings belong to one process: reach an engine's worker with `collective_rpc`.
Any thread may call these functions.
"""

import contextlib
import ctypes
import dataclasses
import sys
from collections.abc import Iterator
from types import ModuleType

from vllm_accel.errors import AccelError
from vllm_accel.simulator import environment


@dataclasses.dataclass(frozen=True)
class Counters:
    """Totals since the process began. Subtract two readings to get what happened between."""

    replays: int
    updates: int  # of task groups in captured graphs
    host_waits: int  # for an event, a stream or the device, be the work finished or not
    idle_host_waits: int  # those with no kernel or replay submitted after the awaited point
    eager_launches: int  # kernels outside any graph
    eager_copies: int  # copies between host and device outside any graph
    captures: int
    live_streams: int  # those that graphs hold included
    live_graphs: int
    memory_bytes: int  # of device memory, torch_npu's cache included

    def __sub__(self, earlier: "Counters") -> "Counters":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(earlier), strict=True)
        return Counters(*(now - then for now, then in pairs))


def is_active() -> bool:
    """Whether this process runs under `vllm-accel simulate`."""
    return str(environment.HERE / "site") in sys.path


def counters() -> Counters:
    runtime = _runtime()
    raw = runtime.Counters()
    runtime.acl.simGetCounters(ctypes.byref(raw))
    return Counters(**{name: getattr(raw, name) for name, _ in raw._fields_})


def configure(
    *, lazy: bool | None = None, stream_quota: int | None = None, memory_bytes: int | None = None
) -> dict[str, int]:
    """Changes the given settings of every device, and returns what they were."""
    runtime = _runtime()
    settings = runtime.Settings()
    runtime.acl.simGetSettings(ctypes.byref(settings))
    wanted = {"lazy": lazy, "stream_quota": stream_quota, "memory_bytes": memory_bytes}
    previous = {}
    for name, value in wanted.items():
        if value is not None:
            previous[name] = getattr(settings, name)
            setattr(settings, name, value)
    runtime.acl.simSetSettings(ctypes.byref(settings))
    return previous


@contextlib.contextmanager
def configured(**settings: int) -> Iterator[None]:
    """`configure`, for the length of a `with` block."""
    previous = configure(**settings)  # type: ignore[arg-type]
    try:
        yield
    finally:
        configure(**previous)  # type: ignore[arg-type]


def _runtime() -> ModuleType:
    if not is_active():
        raise AccelError("This process is not simulated. Start it with `vllm-accel simulate --`.")
    import torch  # noqa: F401  (importing it is what starts the simulator)

    from vllm_accel.simulator import runtime

    return runtime
