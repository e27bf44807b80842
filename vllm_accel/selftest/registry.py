"""How a check is declared, and how the checks of a device are found."""

import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# Raises if the device is wrong. It may return a remark for the report.
CheckFunction = Callable[["torch.device"], str | None]


class Skipped(Exception):
    """Raised by a check that does not apply to this device. The message gives the reason."""


@dataclass(frozen=True)
class Description:
    name: str
    breaks: str  # what a user loses if the check fails
    avoid: str | None = None  # the flag or setting that keeps an engine off this code
    all_ranks: bool = False  # it runs on all of `--devices` at once


@dataclass(frozen=True)
class Check:
    description: Description
    run: CheckFunction


def check(
    breaks: str, avoid: str | None = None, *, all_ranks: bool = False
) -> Callable[[CheckFunction], Check]:
    """Declare a check, which is named `module.function`.

    It runs as a worker's code does: in inference mode, with the backend's kernels registered,
    a `VllmConfig` that has no model, and vLLM's process groups. torch is seeded before each.
    """

    def declare(function: CheckFunction) -> Check:
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
        return Check(Description(name, breaks, avoid, all_ranks), function)

    return declare


def checks_of(device_type: str) -> list[Check]:
    return find_checks(f"{__package__}.{folder}" for folder in ("common", device_type))


def find_checks(packages: Iterable[str]) -> list[Check]:
    checks = []
    for package in map(import_module, packages):
        for module in pkgutil.iter_modules(package.__path__):
            checks += _checks_in(f"{package.__name__}.{module.name}")
    return checks


def _checks_in(module: str) -> list[Check]:
    try:
        values = vars(import_module(module)).values()
    except Exception as error:
        failure = error

        def fail(device: "torch.device") -> None:
            raise failure

        name = f"{module.rpartition('.')[2]}.import"
        return [Check(Description(name, "whatever this module checks"), fail)]
    return [each for each in values if isinstance(each, Check) and each.run.__module__ == module]
