"""The environment variables that put a process, and its children, on simulated NPUs."""

import importlib.util
import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from vllm_accel.errors import AccelError

HERE = Path(__file__).parent
# Stand-ins for the CANN libraries that torch_npu links to; setup.py builds them.
LIBRARIES = ("ascendcl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "hccl")
# Not site-packages: torch loads any torch_npu that it finds, and fails where there is no CANN.
TORCH_NPU_HOME = Path(sys.prefix, "share", "vllm-accel", "torch-npu")
TORCH_NPU_VERSION = "2.14.0"
PREFIX = "VLLM_ACCEL_SIM_"
TRITON_LOG = PREFIX + "TRITON_LOG"


@dataclass(frozen=True)
class Options:
    """The simulated machine. Each field travels in a variable, such as VLLM_ACCEL_SIM_LAZY."""

    devices: int = 1
    memory_mib: int = 2048
    # Leaves room for about 1,800 graphs, as older drivers do.
    stream_quota: int = 1920
    lazy: int = 0

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "Options":
        values = {}
        for field in fields(cls):
            variable = PREFIX + field.name.upper()
            text = environ.get(variable, str(field.default))
            low, high = (0, 1) if field.name == "lazy" else (1, _LIMITS[field.name])
            if not (text.isdecimal() and low <= int(text) <= high):
                flag = "--" + field.name.replace("_", "-")
                raise AccelError(
                    f"{flag} (or {variable}) must be a whole number from {low} to {high}, "
                    f"not {text!r}."
                )
            values[field.name] = int(text)
        return cls(**values)


_LIMITS = {"devices": 16, "memory_mib": 1 << 20, "stream_quota": 1 << 20}


def library_path(name: str) -> Path:
    return HERE / f"lib{name}.so"


def check_installed() -> None:
    if not all(library_path(name).exists() for name in LIBRARIES):
        raise AccelError(
            "The simulator's runtime was not built when vllm-accel was installed. "
            "Install a C++17 compiler (g++), then install vllm-accel again."
        )
    if not (TORCH_NPU_HOME / "torch_npu").is_dir() and not importlib.util.find_spec("torch_npu"):
        raise AccelError(
            "The simulator needs torch_npu. Install it where only the simulator looks: "
            f"pip install --no-deps --target {shlex.quote(str(TORCH_NPU_HOME))} "
            f"torch-npu=={TORCH_NPU_VERSION}"
        )


def simulated(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ`, changed so that Python processes started in it see simulated NPUs."""
    paths = [str(HERE / "site"), str(TORCH_NPU_HOME), *environ.get("PYTHONPATH", "").split(":")]
    return {
        PREFIX + "DEVICES": str(Options.devices),  # always set, so that tools can label a run
        # A kernel that touches freed device memory is a segmentation fault: say where.
        "PYTHONFAULTHANDLER": "1",
        # torch_npu refuses to have torch's allocator settings beside its own, which are below.
        **{name: value for name, value in environ.items() if name != "PYTORCH_ALLOC_CONF"},
        "PYTHONPATH": os.pathsep.join(dict.fromkeys(filter(None, paths))),
        # `bootstrap` loads torch_npu, once the runtime is in place.
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        # Kernels are launched from Python, so they would overtake torch_npu's launch thread.
        "TASK_QUEUE_ENABLE": "0",
        # The runtime cannot map physical memory into reserved addresses.
        "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:False",
        # Simulated devices compute on the host's few cores, and must share them.
        "CPU_AFFINITY_CONF": "0",
        # Do not start CANN's operator compiler.
        "ACL_OP_INIT_MODE": "1",
        "TRITON_INTERPRET": "1",
        # Hides real GPUs, and keeps vLLM from disabling Triton for want of a driver.
        "CUDA_VISIBLE_DEVICES": "",
    }
