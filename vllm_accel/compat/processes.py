"""Patches that make a server's processes end properly when one of them is killed."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from vllm_accel.compat.patching import patched
from vllm_accel.errors import AccelError
from vllm_accel.logger import logger

# How long a process without its parent gets to shut down in order.
GRACE_SECONDS = 15
_ENGINE_DIED = "The engine died, so the server has stopped. The log above has the cause."
_RANK_DIED = "A rank died, so this node has stopped. The log above has the cause."
_CHILD_MAINS = (
    "vllm.v1.engine.core:EngineCoreProc.run_engine_core",
    "vllm.v1.engine.coordinator:DPCoordinatorProc.run_coordinator",
)
_stock_mains: dict[str, Callable[..., None]] = {}


@cache
def end_children_with_parent() -> None:
    """Have engine cores end when the process that started them is gone.

    After a SIGKILL of the front end they would hold the device for good. Workers already follow
    their engine core. This can go when an engine core watches its parent too.
    """
    for path in _CHILD_MAINS:
        owner, _, name = path.rpartition(".")
        _stock_mains[path] = resolve_name(path)
        setattr(resolve_name(owner), name, staticmethod(partial(_run_child, path)))


def _run_child(path: str, /, *args: object, **kwargs: object) -> None:
    end_with_parent()
    # A forked child has inherited the patch, and a spawned one has not.
    (_stock_mains.get(path) or resolve_name(path))(*args, **kwargs)


def end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is None:
        return

    def watch() -> None:
        parent.join()
        logger.error("vllm_accel: the parent process %d is gone, so this one ends.", parent.pid)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="ParentWatcher", daemon=True).start()


def fail_when_the_engine_dies() -> None:
    """End `vllm serve` with status 1 if its engine or one of its ranks has died.

    vLLM ends it with 0, which `Restart=on-failure` takes for a deliberate stop. This can go when
    `serve_http` and `run_headless` raise.
    """
    _fail_headless_server()
    _fail_headless_node_of_ranks()
    # A script that serves no HTTP has not imported this module, and need not.
    if entry := sys.modules.get("vllm.entrypoints.launchers.api_server.entry"):
        _fail_http_server(entry)


@cache
def _fail_http_server(entry: ModuleType) -> None:
    serve = entry.serve_http

    async def serve_or_fail(app: Any, *args: object, **kwargs: object) -> Awaitable[None]:
        if multiprocessing.current_process().name.startswith("ApiServer"):  # one of several
            end_with_parent()
        engine = app.state.engine_client
        shut_down, asked_to_stop = engine.shutdown, threading.Event()

        def note_and_shut_down(*args: object, **kwargs: object) -> None:
            asked_to_stop.set()
            shut_down(*args, **kwargs)

        # While it serves, only a signal leads to this call. The engine counts as dead after it.
        with patched(engine, "shutdown", note_and_shut_down):
            closing = await serve(app, *args, **kwargs)
        died = engine.errored and not asked_to_stop.is_set()

        async def close() -> None:
            await closing
            if died:
                raise AccelError(_ENGINE_DIED)

        return close()

    vars(entry)["serve_http"] = serve_or_fail


@cache
def _fail_headless_server() -> None:
    from vllm.v1.engine.utils import CoreEngineProcManager

    monitor = CoreEngineProcManager.monitor_engine_liveness

    def monitor_or_fail(self: CoreEngineProcManager) -> None:
        monitor(self)
        # Every other server calls this in a thread, and has its own way to learn of the death.
        if self.failed_proc_name and threading.current_thread() is threading.main_thread():
            raise AccelError(_ENGINE_DIED)

    CoreEngineProcManager.monitor_engine_liveness = monitor_or_fail


@cache
def _fail_headless_node_of_ranks() -> None:
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    monitor = MultiprocExecutor.start_worker_monitor

    def monitor_or_fail(self: MultiprocExecutor, inline: bool = False) -> None:
        monitor(self, inline)
        # Only a node with no engine of its own waits inline. A signal ends that with SystemExit.
        if inline and self.is_failed:
            raise AccelError(_RANK_DIED)

    MultiprocExecutor.start_worker_monitor = monitor_or_fail
