"""Chooses the device: the `--device` flag, then the environment, then a probe.

vLLM resolves its platform while it is still being imported, long before it parses its
arguments. So this module reads them itself, and imports other packages only inside functions.
"""

import argparse
import ctypes
import logging
import os
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from vllm_accel.compat.version import describe_mismatch, vllm_is_supported
from vllm_accel.errors import AccelError

DEVICE_VARIABLE = "VLLM_ACCEL_DEVICE"
PLUGIN_NAME = "accel"
# vLLM may call the entry point twice in each of its processes, and they all inherit this.
_WARNED_VARIABLE = "_VLLM_ACCEL_WARNED"
_SIMULATOR_HINT = "To try a simulated NPU, put `vllm-accel simulate --` before the command."


def _why_no_npu() -> str | None:
    if find_spec("torch_npu") is None:
        return "torch_npu is not installed; install vllm_accel with its `npu` extra"
    import torch  # noqa: F401  (vLLM has done so by now, and the benchmark must see the same)

    # Without CANN, importing torch_npu fails halfway and leaves torch patched.
    try:
        ctypes.CDLL("libascendcl.so")
    except OSError as error:
        return f"CANN does not load ({error}); install it and source its set_env.sh"
    try:
        import torch_npu
    except Exception as error:
        raise AccelError(
            f"CANN is installed, but torch_npu does not import: {error}. Install the torch_npu "
            "that matches your torch and CANN."
        ) from error
    if not torch_npu.npu.is_available():
        return "torch_npu finds no NPU; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES"
    return None


def _why_no_cuda() -> str | None:
    # vLLM's probe asks NVML, so CUDA stays uninitialised and workers can still be forked.
    from vllm.platforms import cuda_platform_plugin

    if cuda_platform_plugin() is None:
        return "vLLM finds no NVIDIA GPU; check `nvidia-smi`, and that vLLM is a CUDA build"
    return None


class _Device(NamedTuple):
    platform: str
    why_missing: Callable[[], str | None]


# In the order of the probe. Whoever has set CANN up beside a GPU means to use it.
DEVICES = {
    "npu": _Device("vllm_accel.platform.npu.NpuPlatform", _why_no_npu),
    "cuda": _Device("vllm_accel.platform.cuda.AccelCudaPlatform", _why_no_cuda),
}
_CHOICES = ("auto", *sorted(DEVICES))


def select_platform() -> str | None:
    """Choose the device for this process and its children, and name its platform class."""
    if not vllm_is_supported():
        _leave_to_stock_vllm()
        return None

    from vllm import envs

    # vLLM warns of any VLLM_* variable that is not in its table.
    envs.environment_variables[DEVICE_VARIABLE] = lambda: os.getenv(DEVICE_VARIABLE)
    device = _choose_device()
    if device is None:
        return None
    _refuse_other_plugins()
    os.environ[DEVICE_VARIABLE] = device
    return DEVICES[device].platform


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    """Let a vLLM command accept and document the flag that `select_platform` has acted on."""
    if vllm_arguments() is not None:
        parser.add_argument(
            "--device",
            type=str.lower,
            choices=_CHOICES,
            default="auto",
            help=f"The kind of device to run on. `auto` takes {DEVICE_VARIABLE} if that is set, "
            "and otherwise the accelerator that this machine has.",
        )


def vllm_arguments() -> list[str] | None:
    """The arguments of a vLLM command. None in any other program, whose `--device` is its own."""
    # What follows `python` and its options: a script's path or a module's name.
    program = sys.orig_argv[-len(sys.argv)] if len(sys.argv) < len(sys.orig_argv) else ""
    is_module = program.startswith("vllm.entrypoints.")
    return sys.argv[1:] if is_module or Path(sys.argv[0]).name == "vllm" else None


def expected_device(flag: str) -> str:
    """The device that `vllm serve --device FLAG` takes, if it finds one. Imports no vLLM."""
    if named := _named_device(flag):
        return named[0]
    *first, last = DEVICES  # the last one's probe is vLLM's
    return next((name for name in first if DEVICES[name].why_missing() is None), last)


def _named_device(flag: str | None) -> tuple[str, str] | None:
    """The device that the user has chosen, and the words that chose it."""
    variable = os.getenv(DEVICE_VARIABLE) or None
    for source, value in (("--device ", flag), (f"{DEVICE_VARIABLE}=", variable)):
        if value is None or (name := value.lower()) == "auto":
            continue
        if name not in DEVICES:
            raise AccelError(f"{source}{value}: no such device. Choose {', '.join(_CHOICES)}.")
        return name, source + value
    return None


def _leave_to_stock_vllm() -> None:
    """Let a vLLM that we do not support run without us, unless the command needs us."""
    from vllm_accel.platform.our_settings import find_our_setting

    arguments = vllm_arguments() or []
    flag = _device_flag(arguments)
    if expected_device(flag or "auto") == "npu":
        raise AccelError(describe_mismatch())  # Stock vLLM has no platform for an NPU.
    asked = find_our_setting(arguments, _config_file(arguments))
    if flag is not None:
        asked = f"--device {flag}"
    elif named := _named_device(None):
        _, asked = named
    if asked:
        raise AccelError(f"{describe_mismatch()} For stock vLLM, remove {asked}.")
    if _WARNED_VARIABLE not in os.environ:
        os.environ[_WARNED_VARIABLE] = "1"
        logging.getLogger(__name__).warning(
            "vllm_accel is off, and this is stock vLLM. %s", describe_mismatch()
        )


def _choose_device() -> str | None:
    flag = _device_flag(vllm_arguments() or [])
    if named := _named_device(flag):
        name, words = named
        if reason := DEVICES[name].why_missing():
            raise AccelError(f"{words} cannot be used: {reason}. {_SIMULATOR_HINT}")
        return name

    for name, device in DEVICES.items():
        if device.why_missing() is None:
            return name
    if flag is not None:
        # Only our platforms add the flag, so vLLM would reject it with a puzzling message.
        raise AccelError(
            f"--device {flag} found neither an Ascend NPU nor an NVIDIA GPU. Leave the flag out "
            f"to let vLLM choose among its own platforms. {_SIMULATOR_HINT}"
        )
    return None


def _device_flag(arguments: Sequence[str]) -> str | None:
    """The value of `--device`. As in vLLM, the command line wins over a `--config` file."""
    if (device := _value_of("--device", arguments)) is not None:
        return device
    settings = _config_file(arguments)
    return str(settings["device"]) if "device" in settings else None


def _value_of(flag: str, arguments: Sequence[str]) -> str | None:
    # Exact names only: `--device-ids` is vLLM's.
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(flag, dest="value", nargs="?", const="")
    return parser.parse_known_args(arguments)[0].value


def _config_file(arguments: Sequence[str]) -> dict[str, Any]:
    if not (path := _value_of("--config", arguments)):
        return {}

    import yaml

    try:
        settings = yaml.safe_load(Path(path).read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise AccelError(f"--config {path} cannot be read: {error}") from error
    return settings if isinstance(settings, dict) else {}


def _refuse_other_plugins() -> None:
    from importlib.metadata import entry_points

    from vllm import envs

    allowed = envs.VLLM_PLUGINS
    for plugin in entry_points(group="vllm.platform_plugins"):
        if plugin.name == PLUGIN_NAME or (allowed is not None and plugin.name not in allowed):
            continue
        try:
            is_active = plugin.load()() is not None
        except Exception:  # vLLM logs this, and takes the plugin for inactive.
            continue
        if is_active:
            raise AccelError(
                f"The platform plugin `{plugin.name}` is active too, and vLLM takes only one. "
                f"Uninstall one of them, or choose: VLLM_PLUGINS={PLUGIN_NAME} or "
                f"VLLM_PLUGINS={plugin.name}."
            )
