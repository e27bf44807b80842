"""Carries an `AccelError` from a starting worker to the process that the user started.

vLLM logs the error in the worker's process, and then raises only "Engine core initialization
failed" in its own, two long tracebacks later. Workers on other machines are left to that.
"""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from tempfile import NamedTemporaryFile

from vllm_accel.errors import AccelError, chain_of

# Not "VLLM_": Ray would copy that to machines which lack the file.
_VARIABLE = "_VLLM_ACCEL_RELAY"
_VERSION = 1


@contextmanager
def receiving() -> Iterator[None]:
    """Start engines inside this. If they fail, it raises their `AccelError`, given one."""
    with NamedTemporaryFile("r", prefix="vllm_accel-", suffix=".jsonl") as file:
        os.environ[_VARIABLE] = file.name
        try:
            yield
        except Exception as error:
            sent = json.loads(file.readline() or "{}")  # the first rank to fail
            if sent.get("version") == _VERSION:
                raise AccelError(sent["message"]) from error
            raise
        finally:
            os.environ.pop(_VARIABLE, None)


class _Sender(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logged = record.exc_info[1] if record.exc_info else None
        ours = next((error for error in chain_of(logged) if isinstance(error, AccelError)), None)
        if ours is None or _VARIABLE not in os.environ:
            return
        line = json.dumps({"version": _VERSION, "message": str(ours)})
        with suppress(FileNotFoundError):  # the start is over, and nobody reads it
            descriptor = os.open(os.environ[_VARIABLE], os.O_WRONLY | os.O_APPEND)
            with open(descriptor, "w") as file:
                print(line, file=file)


@cache
def send_logged_errors() -> None:
    """The worker's end. Each of vLLM's executors logs what a worker raises, wherever it does."""
    logging.getLogger("vllm").addHandler(_Sender(logging.ERROR))
