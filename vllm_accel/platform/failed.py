"""Stops vLLM when the platform cannot be chosen, or a setting is refused."""

import logging
import sys
from types import TracebackType
from typing import ClassVar

from vllm_accel.errors import AccelError
from vllm_accel.platform.selection import vllm_arguments


class FailedPlatform:
    """Raises when vLLM builds it, which is the first place where vLLM lets an error through."""

    error: ClassVar[Exception]

    def __init__(self) -> None:
        raise self.error


def fail(error: Exception) -> str:
    """End a vLLM command with one line, or have `error` raised in the program that imports vLLM."""
    if isinstance(error, AccelError) and vllm_arguments() is not None:
        sys.exit(f"vllm_accel: {error}")
    # vLLM never builds the class if a second plugin is active; it raises an error of its own.
    logging.getLogger(__name__).error("vllm_accel: %s", error)
    FailedPlatform.error = error
    return f"{__name__}.{FailedPlatform.__name__}"


def end_commands_with_one_line() -> None:
    """Leave the traceback off an `AccelError` that ends a vLLM command."""
    if vllm_arguments() is None:
        return
    show_others = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, AccelError):
            print(f"vllm_accel: {error}", file=sys.stderr)
        else:
            show_others(kind, error, trace)

    sys.excepthook = show
