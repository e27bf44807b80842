"""Takes the first steps of `vllm serve` in a child process, since a broken driver may crash it."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from multiprocessing import get_context

from vllm_accel.compat.posed_gpu import pose_as_gpu
from vllm_accel.doctor.cards import MAX_DEVICES, Card
from vllm_accel.doctor.report import Check, Report
from vllm_accel.errors import AccelError, SeveralErrors
from vllm_accel.platform.active import require_our_platform
from vllm_accel.platform.selection import DEVICES

_MODELSCOPE = "VLLM_USE_MODELSCOPE"
_REINSTALL = "Install vllm-accel in a fresh virtual environment, so that the versions match."
_TRITON_HINT = (
    "A Triton kernel must compile and launch. Install the versions that the other checks expect, "
    "source CANN's set_env.sh, and delete ~/.triton/cache."
)


def dry_run(serve_arguments: list[str], card: Card | None = None) -> Report:
    """With a `card`, it plans for that. For an NPU, the caller must have set up the simulator."""
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        try:
            return child.submit(_dry_run, serve_arguments, card).result()
        except BrokenExecutor:
            message = (
                "The process died while it loaded torch, vLLM or a driver. `python -X faulthandler "
                "-c 'from vllm import LLM'` shows where. Check free memory, and that the driver "
                "and CANN match torch."
            )
            return Report([Check("import", "error", message)])


def _dry_run(serve_arguments: list[str], card: Card | None) -> Report:
    os.dup2(2, 1)  # vLLM logs to standard output, where the report goes
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    sys.argv = ["vllm", "serve", *serve_arguments]  # the entry point reads --device from here
    report = Report()
    # vLLM would fail at every import that follows, each time with another check's hint.
    lacks_modelscope = _asks_for_modelscope() and find_spec("modelscope") is None
    if lacks_modelscope:
        del os.environ[_MODELSCOPE]
    with _checking(report, "import", _REINSTALL):
        _import_vllm(card)
    if report.ok:
        with _checking(report, "platform", _REINSTALL):
            report.checks.append(_platform(card))
    has_platform = report.ok
    report.checks += _environment() if has_platform else _devices()
    if lacks_modelscope:
        message = f"{_MODELSCOPE} is set. Unset it, or run `pip install 'modelscope>1.18'`."
        report.checks.append(Check("environment", "error", message))
    if has_platform and serve_arguments and not lacks_modelscope:
        with _checking(report, "command line", "Correct the model's name or the flags."):
            from vllm_accel.doctor.plan import add_plan

            add_plan(report, serve_arguments)
    if has_platform and card is None:
        # Last, as it sets the process up as a worker, which changes the environment.
        with _checking(report, "Triton", _TRITON_HINT):
            report.checks += _launch_triton()
    return report


def _asks_for_modelscope() -> bool:
    return os.getenv(_MODELSCOPE, "").strip().lower() in ("1", "true")


def _import_vllm(card: Card | None) -> None:
    if card is not None and card.device == "cuda":
        pose_as_gpu(
            DEVICES["cuda"].platform,
            name=f"NVIDIA {card.name}",
            capability=card.capability,
            memory_bytes=card.memory_gib << 30,
            count=MAX_DEVICES["cuda"],
        )
    import vllm  # noqa: F401


def _platform(card: Card | None) -> Check:
    if card is None:
        return Check("platform", "ok", require_our_platform())
    if card.device == "npu":
        require_our_platform()
    message = (
        f"Planned for {card.name}, with {card.memory_gib} GiB a device. This machine's drivers "
        "were not checked: run `vllm-accel doctor` again on the server."
    )
    return Check("platform", "note", message)


def _launch_triton() -> Iterator[Check]:
    """On an NPU this takes the driver, CANN's compilers and the host's, and torch's headers."""
    from vllm.platforms import current_platform

    backend = current_platform.device_backend()
    if backend.capabilities.known_to_vllm:
        return
    backend.set_up_process()
    current_platform.register_triton_kernel_overrides()
    from vllm_accel.backends.sampler_check import check_sampler

    check_sampler(backend.open_device(0))
    yield Check("Triton", "ok", "The sampling kernels compile, launch and agree with the CPU.")


@contextmanager
def _checking(report: Report, name: str, hint: str) -> Iterator[None]:
    """Record a failure. Our own errors bring their hint, and all others get `hint`."""
    try:
        yield
    except SeveralErrors as error:
        report.checks += [Check(name, "error", message) for message in error.messages]
    except (AccelError, SystemExit) as error:
        report.checks.append(Check(name, "error", str(error).removeprefix("vllm_accel: ")))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".rstrip(".")
        report.checks.append(Check(name, "error", f"{cause}. {hint}"))


def _devices() -> Iterator[Check]:
    for name, device in DEVICES.items():
        try:
            reason = device.why_missing()
        except (Exception, SystemExit) as error:
            reason = f"the probe fails: {error}"
        yield Check(f"device {name}", "note", reason or "present")


def _environment() -> Iterator[Check]:
    from vllm.platforms import current_platform

    try:
        current_platform.validate_environ(hard_fail=False)
    except ValueError as error:
        yield Check("environment", "error", str(error))
    if current_platform.device_type == "npu":
        from vllm_accel.backends.npu.refusals import refused_variables

        # Only a warning: a flag can make such a variable harmless, and the flags are checked next.
        for message in refused_variables():
            yield Check("environment", "warning", message)
