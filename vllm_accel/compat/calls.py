"""Tells a worker of each call that reaches it between steps."""

from collections.abc import Callable
from functools import cache
from typing import Any

# What an executor calls in every step. Any other call may have changed the worker.
STEP_CALLS = frozenset(
    {
        "execute_model",
        "sample_tokens",
        "take_draft_token_ids",
        "next_kv_transfer_poll_time",
        "poll_kv_transfers",
    }
)


@cache
def note_calls_outside_steps(note: Callable[[Any], None]) -> None:
    """Call `note(worker)` before a worker runs any method or callable that is no part of a step.

    vLLM's executors all dispatch in one of two functions. Another package's executor reaches the
    worker's methods through its wrapper. This can go when a worker has a hook on its calls.
    """
    from vllm.v1.executor import uniproc_executor
    from vllm.v1.executor.multiproc_executor import WorkerProc
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    run_here, run_in_worker_process = uniproc_executor.run_method, WorkerProc._execute_worker_rpc
    forward = WorkerWrapperBase.__getattr__

    def note_unless_step(wrapper: WorkerWrapperBase, method: object) -> None:
        if not (isinstance(method, str) and method in STEP_CALLS):
            note(vars(wrapper).get("worker"))

    def run_method(obj: Any, method: Any, args: Any, kwargs: Any) -> Any:
        note_unless_step(obj, method)
        return run_here(obj, method, args, kwargs)

    def execute_worker_rpc(process: WorkerProc, request: Any) -> None:
        _call_id, method, *_ = request
        note_unless_step(process.worker, method)
        run_in_worker_process(process, request)

    def get_from_worker(wrapper: WorkerWrapperBase, name: str) -> Any:
        note_unless_step(wrapper, name)
        return forward(wrapper, name)

    uniproc_executor.run_method = run_method
    WorkerProc._execute_worker_rpc = execute_worker_rpc
    WorkerWrapperBase.__getattr__ = get_from_worker
