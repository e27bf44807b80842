"""Lets triton-ascend 3.2 build its host code against CANN 9 and torch 2.14."""

import subprocess
import sys
from typing import Any

_BUILD_MODULE = "triton.backends.ascend.utils"
_OLD_STANDARD = "-std=c++17"
_NEW_FLAGS = (
    # torch's headers stop with an error under anything older.
    "-std=c++20",
    # CANN 9.0 renamed this enumerator, and kept its value.
    "-DRT_LIMIT_TYPE_SIMT_WARP_STACK_SIZE=RT_LIMIT_TYPE_SIMT_STACK_SIZE",
)


def _with_new_flags(command: list[str]) -> list[str]:
    return [*command, *_NEW_FLAGS] if _OLD_STANDARD in command else command


class _Subprocess:
    """The `subprocess` module, as triton-ascend's build functions see it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(subprocess, name)

    def run(self, command: list[str], **options: Any) -> Any:
        return subprocess.run(_with_new_flags(command), **options)

    def check_call(self, command: list[str], **options: Any) -> int:
        return subprocess.check_call(_with_new_flags(command), **options)


def build_with_current_headers() -> None:
    """Add two flags to the commands that compile triton-ascend's driver and launchers.

    It has no setting for flags. Call this after Triton is imported and before its driver is
    first used. It can go when a release on PyPI is made for CANN 9 and compiles as C++20.
    """
    if module := sys.modules.get(_BUILD_MODULE):  # The simulator runs on Triton's own package.
        module.subprocess = _Subprocess()  # type: ignore[attr-defined]
