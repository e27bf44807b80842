"""The software that an Ascend host needs, and the versions that the NPU backend is written for."""

import os
import re
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from vllm_accel.doctor.report import Check

DRIVER, CANN, TRITON_ASCEND = "25.5.1", "9.1", "3.2.0"
# Older drivers cannot update a graph, and triton-ascend 3.2 is made for no older CANN.
_OLDEST_DRIVER, _OLDEST_CANN = "25.0", "8.5"
_DRIVER_RECORD = Path("/usr/local/Ascend/driver/version.info")
_NEEDED_MODULES = ("pybind11", "decorator", "scipy")


def check_ascend(packages: dict[str, str]) -> Iterator[Check]:
    driver = _version_in(_DRIVER_RECORD)
    yield _driver(driver)
    yield _cann(has_driver=driver is not None)
    if driver is not None:
        yield from _packages(packages)
        yield from _compilers()


def _driver(version: str | None) -> Check:
    name = "Ascend driver"
    if version is None:
        return Check(name, "note", f"No {_DRIVER_RECORD}. An NPU needs Huawei's driver.")
    if _numbers(version) >= _numbers(DRIVER):
        return Check(name, "ok", version)
    hint = f"Install driver and firmware {DRIVER} or later."
    if () < _numbers(version) < _numbers(_OLDEST_DRIVER):
        return Check(name, "error", f"{version} cannot update graphs. {hint}")
    return Check(name, "warning", f"{version} is not one that CANN {CANN} is used with. {hint}")


def _cann(has_driver: bool) -> Check:
    home = os.getenv("ASCEND_HOME_PATH")
    if not home:
        message = "ASCEND_HOME_PATH is not set. For an NPU, install CANN and source its set_env.sh."
        return Check("CANN", "warning" if has_driver else "note", message)
    records = Path(home).glob("*/ascend_toolkit_install.info")
    version = next(filter(None, map(_version_in, records)), None)
    if version is None:
        message = f"No toolkit is recorded in {home}. Source the set_env.sh of an installed CANN."
        return Check("CANN", "warning", message)
    if _numbers(version)[:2] == _numbers(CANN):
        return Check("CANN", "ok", f"{version} in {home}")
    message = f"{version} in {home}. The NPU backend is written for {CANN}. Install that"
    if () < _numbers(version) < _numbers(_OLDEST_CANN):
        return Check("CANN", "error", f"{message}.")
    return Check("CANN", "warning", f"{message}, or run `vllm-accel selftest` before you serve.")


def _packages(packages: dict[str, str]) -> Iterator[Check]:
    version = packages.get("triton-ascend")
    hint = f"Uninstall triton, then run `pip install triton-ascend=={TRITON_ASCEND}`."
    if version is None:
        yield Check("triton-ascend", "error", f"Not installed. {hint}")
    elif version != TRITON_ASCEND:
        message = (
            f"{version} is installed, and the kernels are checked with {TRITON_ASCEND}. Run "
            "`vllm-accel selftest` before you serve."
        )
        yield Check("triton-ascend", "warning", message)
    if "+cu" in packages.get("torch", ""):
        yield Check("torch", "error", "torch_npu needs a torch without CUDA. Run `make setup`.")
    if missing := " ".join(name for name in _NEEDED_MODULES if find_spec(name) is None):
        message = f"triton-ascend and CANN import more. Run `pip install {missing}`."
        yield Check("packages", "error", message)


def _compilers() -> Iterator[Check]:
    missing = [name for name in ("bisheng", "bishengir-compile") if not shutil.which(name)]
    if not any(map(shutil.which, (os.getenv("CC", ""), "clang++", "g++"))):
        missing.append("g++")
    if missing:
        message = (
            f"Triton needs {', '.join(missing)} on the PATH. Source CANN's set_env.sh, and install "
            "a C++20 compiler."
        )
        yield Check("compilers", "error", message)


def _numbers(version: str) -> tuple[int, ...]:
    """The leading numbers: (25, 0) for 25.0.RC1."""
    return tuple(map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])))


def _version_in(record: Path) -> str | None:
    try:
        match = re.search(r"(?im)^version=(\S+)", record.read_text(errors="replace"))
    except OSError:
        return None
    return match[1] if match else None
