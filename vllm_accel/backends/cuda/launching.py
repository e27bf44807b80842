"""Launches that can be told to compile only, so that many kernels compile side by side."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton

_THREADS = 8
_compile_only = ContextVar("compile_only", default=False)


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    kernel.run(*args, grid=grid, warmup=_compile_only.get(), **options)


def only_compiling() -> bool:
    return _compile_only.get()


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, `launch` runs nothing. Its kernels are compiled by the time that this ends."""
    token = _compile_only.set(True)
    try:
        with ThreadPoolExecutor(_THREADS) as threads, triton.AsyncCompileMode(threads):
            yield
    finally:
        _compile_only.reset(token)
