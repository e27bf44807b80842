"""The checks that import neither torch nor vLLM, and so work when those are broken."""

import os
import platform
import subprocess
from collections.abc import Iterator
from importlib.metadata import distributions, entry_points

from vllm_accel.compat.version import VLLM_SERIES, check_vllm_version
from vllm_accel.config.vllm_ascend import ignored_variables
from vllm_accel.doctor.ascend import check_ascend
from vllm_accel.doctor.report import Check
from vllm_accel.errors import AccelError
from vllm_accel.platform.selection import PLUGIN_NAME

_PACKAGES = ("vllm-accel", "vllm", "torch", "torch-npu", "triton", "triton-ascend")


def check_installation(with_drivers: bool = True) -> Iterator[Check]:
    found = _installed()
    yield from check_versions(found)
    if with_drivers:
        yield _nvidia_driver()
        yield from check_ascend(found)
    yield from _plugins()
    for message in ignored_variables():
        yield Check("environment", "warning", message)


def _installed() -> dict[str, str]:
    found = {name: next(iter(distributions(name=name)), None) for name in _PACKAGES}
    return {name: package.version for name, package in found.items() if package}


def check_versions(found: dict[str, str]) -> Iterator[Check]:
    listed = "".join(f", {name} {version}" for name, version in found.items())
    yield Check("versions", "note", f"Python {platform.python_version()}{listed}")
    if "vllm" not in found:
        yield Check("vllm", "error", f"Not installed. Run `pip install 'vllm=={VLLM_SERIES}.*'`.")
    else:
        try:
            check_vllm_version()
        except AccelError as error:
            yield Check("vllm", "error", str(error))
    if "torch" in found and "torch-npu" in found:
        torch, torch_npu = (".".join(found[name].split(".")[:2]) for name in ("torch", "torch-npu"))
        if torch != torch_npu:
            message = f"It is for torch {torch_npu}. Run `pip install 'torch-npu=={torch}.*'`."
            yield Check("torch-npu", "error", message)
    if "triton" in found and "triton-ascend" in found:
        message = (
            "triton and triton-ascend overwrite each other's files. Uninstall both, then install "
            "triton-ascend for an NPU or triton for a GPU."
        )
        yield Check("triton", "warning", message)


def _nvidia_driver() -> Check:
    query = ("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    try:
        result = subprocess.run(query, capture_output=True, text=True, timeout=30)
    except FileNotFoundError:
        return Check("NVIDIA driver", "note", "No nvidia-smi. A GPU needs NVIDIA's driver.")
    except (OSError, subprocess.TimeoutExpired) as error:
        fault = str(error)
    else:
        if result.returncode == 0:
            return Check("NVIDIA driver", "ok", "; ".join(result.stdout.splitlines()))
        fault = (result.stdout + result.stderr).strip()
    hint = "Reinstall the driver, or reboot if it has just been upgraded."
    return Check("NVIDIA driver", "warning", f"nvidia-smi fails ({fault}). {hint}")


def _plugins() -> Iterator[Check]:
    """Which of them is active takes running them, which is left to the platform's check."""
    installed = sorted(entry_points(group="vllm.platform_plugins").names)
    allowed = os.getenv("VLLM_PLUGINS")
    loaded = [name for name in installed if allowed is None or name in allowed.split(",")]
    if PLUGIN_NAME not in installed:
        yield Check("plugins", "error", "vLLM cannot see vllm_accel. Install it with pip.")
    elif PLUGIN_NAME not in loaded:
        message = f"VLLM_PLUGINS={allowed!r} turns vllm_accel off. Unset it, or add {PLUGIN_NAME}."
        yield Check("plugins", "error", message)
    elif others := [name for name in loaded if name != PLUGIN_NAME]:
        message = (
            f"Other platform plugins are installed ({', '.join(others)}), and only one may be "
            f"active. Uninstall them, or set VLLM_PLUGINS={PLUGIN_NAME}."
        )
        yield Check("plugins", "warning", message)
    else:
        yield Check("plugins", "ok", f"{PLUGIN_NAME} is the only platform plugin that vLLM loads")
