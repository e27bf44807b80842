"""The Python side of csrc/hccl: each collective is a kernel on the stream that it was given.

So it keeps its place among other work, and a graph captures and replays it like any kernel.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from vllm_accel.simulator import environment, runtime
from vllm_accel.simulator.errors import SimulatorError
from vllm_accel.simulator.peers import Peers, open_hub

# HcclDataType and HcclReduceOp, from hccl_types.h.
_DTYPES = {
    0: torch.int8,
    1: torch.int16,
    2: torch.int32,
    3: torch.float16,
    4: torch.float32,
    5: torch.int64,
    7: torch.uint8,
    11: torch.bfloat16,
}
_REDUCTIONS = ("sum", "prod", "amax", "amin")
_HCCL_E_INTERNAL = 4
_POLL_S = 0.02

_communicators: list[Peers] = []


def _open(root_info: int) -> None:
    address = open_hub().encode() + b"\0"
    ctypes.memmove(root_info, address, len(address))


def _join(ranks: int, root_info: bytes, rank: int, handle: Any) -> None:
    index = c_int()
    runtime.acl.aclrtGetDevice(ctypes.byref(index))
    visible = os.getenv("ASCEND_RT_VISIBLE_DEVICES")
    device = int(visible.split(",")[index.value]) if visible else index.value
    _communicators.append(Peers(root_info.decode(), rank, ranks, device))
    handle[0] = len(_communicators)
    if len(_communicators) == 1:
        threading.Thread(target=_serve_waiting_ranks, name="simulated HCCL", daemon=True).start()


def _collective(
    name: bytes,
    source: int,
    target: int,
    count: int,
    dtype_code: int,
    reduction: int,
    root: int,
    handle: int,
    stream: int,
) -> None:
    operation, peers, dtype = name.decode(), _communicators[handle - 1], _DTYPES.get(dtype_code)
    if dtype is None:
        raise SimulatorError(f"{operation} of HcclDataType {dtype_code} is not simulated.")
    details = [f"{count} x {str(dtype).removeprefix('torch.')}"]
    if reduction >= 0:
        details.append(_REDUCTIONS[reduction].removeprefix("a"))
    if root >= 0:
        details.append(f"from rank {root}")
    # HCCL may choose another algorithm inside a graph, so the ranks must agree on that too.
    details.append("in a graph" if runtime.is_capturing(stream) else "eager")
    call = f"{operation}({', '.join(details)})"
    parts = peers.size if operation == "HcclReduceScatter" else 1

    def kernel() -> None:
        gathered = peers.exchange(call, ctypes.string_at(source, parts * count * dtype.itemsize))
        if not count:
            return
        result = torch.frombuffer(bytearray(gathered), dtype=dtype).view(peers.size, parts, count)
        if reduction >= 0:
            result = _reduce(result[:, peers.rank if parts > 1 else 0], _REDUCTIONS[reduction])
        elif root >= 0:
            result = result[root]
        ctypes.memmove(target, result.data_ptr(), result.nbytes)

    runtime.launch_on(stream, operation, kernel)


def _reduce(parts: torch.Tensor, reduction: str) -> torch.Tensor:
    """Of [ranks, count]. All ranks get the same bits here, which HCCL does not promise."""
    reduced: torch.Tensor = getattr(parts, reduction)(0).to(parts.dtype)
    return reduced


def _serve_waiting_ranks() -> None:
    """In lazy mode, another rank's wait for a collective also depends on this one's device."""
    while True:
        awaited = any(peers.failure is None and peers.is_awaited() for peers in _communicators)
        if not (awaited and runtime.acl.simRunOneLazyTask()):
            time.sleep(_POLL_S)


def _reporting(function: Callable[..., None]) -> Callable[..., int]:
    """Nothing can be raised through C. torch_npu asks the runtime for the message."""

    def call(*args: Any) -> int:
        try:
            function(*args)
        except BaseException as error:
            if not isinstance(error, Exception):
                runtime.interruptions.append(error)
            message = str(error) if isinstance(error, SimulatorError) else repr(error)
            runtime.acl.simSetError(message.removeprefix("Simulated NPU: ").encode())
            return _HCCL_E_INTERNAL
        return 0

    return call


_SIGNATURES: dict[Callable[..., None], tuple[Any, ...]] = {
    _open: (c_void_p,),
    _join: (c_uint32, c_char_p, c_uint32, POINTER(c_ssize_t)),
    _collective: (c_char_p, c_void_p, c_void_p, c_uint64, c_int, c_int, c_int, c_ssize_t, c_void_p),
}
# In the order of `Handlers` in hccl.cpp.
_handlers = [CFUNCTYPE(c_int, *types)(_reporting(each)) for each, types in _SIGNATURES.items()]


def register() -> None:
    table = (c_void_p * len(_handlers))(*(ctypes.cast(each, c_void_p) for each in _handlers))
    ctypes.CDLL(str(environment.library_path("hccl"))).simSetHcclHandlers(table)
