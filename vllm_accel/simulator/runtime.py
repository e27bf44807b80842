"""The Python side of csrc/acl: loads it, and puts Python kernels on its streams."""

import ctypes
import itertools
import os
import sys
import traceback
from collections.abc import Callable
from types import ModuleType

import torch

from vllm_accel.simulator import environment
from vllm_accel.simulator.errors import SimulatorError


class Counters(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "replays",
            "updates",
            "host_waits",
            "idle_host_waits",
            "eager_launches",
            "eager_copies",
            "captures",
            "live_streams",
            "live_graphs",
            "memory_bytes",
        )
    ]


class Settings(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_int64) for name in ("devices", "memory_bytes", "stream_quota", "lazy")
    ]


_kernels: dict[int, tuple[str, Callable[[], object]]] = {}
_ids = itertools.count()
interruptions: list[BaseException] = []  # raised inside a kernel by a signal's handler


@ctypes.CFUNCTYPE(None, ctypes.c_int64)
def _run_kernel(kernel_id: int) -> None:
    """Nothing can be raised through C, so the next launch or host wait reports a failure."""
    name, kernel = _kernels[kernel_id]
    try:
        # The kernel runs on whichever thread happens to wait, and must not see that thread's modes.
        with (
            torch._C._InferenceMode(True),
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
        ):
            kernel()
    except SimulatorError as error:
        acl.simKernelFailed(str(error).encode())
    except (KeyboardInterrupt, SystemExit) as interruption:
        interruptions.append(interruption)
        acl.simKernelFailed(f"{name} was interrupted by {interruption!r}".encode())
    except Exception:
        acl.simKernelFailed(f"{name} failed on the device:\n{traceback.format_exc()}".encode())


def _load() -> ctypes.CDLL:
    # Once they are loaded, the linker finds these by name when torch_npu asks for CANN's.
    libraries = {
        name: ctypes.CDLL(str(environment.library_path(name)), ctypes.RTLD_GLOBAL)
        for name in environment.LIBRARIES
    }
    library = libraries["ascendcl"]
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    library.simLaunch.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool]
    library.simZero.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    library.simTakeRetiredKernel.restype = ctypes.c_int64
    library.simSetKernelRunner(_run_kernel)
    options = environment.Options.read(os.environ)
    settings = Settings(
        options.devices, options.memory_mib << 20, options.stream_quota, options.lazy
    )
    library.simSetSettings(ctypes.byref(settings))
    return library


acl = _load()


def _torch_npu() -> ModuleType:
    return sys.modules["torch_npu"]  # which can load only after this module


def launch(name: str, kernel: Callable[[], object], device: int, *, is_copy: bool = False) -> None:
    """Puts `kernel` on the device's current stream, to be run now or later, or at each replay."""
    launch_on(_torch_npu()._C._npu_getCurrentRawStream(device), name, kernel, is_copy)


def launch_on(stream: int, name: str, kernel: Callable[[], object], is_copy: bool = False) -> None:
    kernel_id = next(_ids)
    _kernels[kernel_id] = name, kernel
    status = acl.simLaunch(stream, kernel_id, is_copy)
    message = acl.aclGetRecentErrMsg().decode() if status else None
    while (retired := acl.simTakeRetiredKernel()) >= 0:
        del _kernels[retired]
    if interruptions:
        raise interruptions.pop()
    if message is not None:
        raise SimulatorError(message)


def is_capturing(stream: int) -> bool:
    active = ctypes.c_int()
    acl.aclmdlRICaptureGetInfo(ctypes.c_void_p(stream), ctypes.byref(active), None)
    return bool(active.value)


def wait_for_stream(device: int) -> None:
    """A host wait that an operator hides, such as `.item()`. It is counted like any other."""
    _torch_npu().npu.current_stream(device).synchronize()
