"""Patches of vLLM's engine core."""

from functools import cache
from typing import Any

from vllm_accel.compat.patching import patched


def answer_speedup_calls() -> None:
    """Let the front end fetch our scheduler's `speedup` totals, as the utility `accel_speedup`.

    This can go when a scheduler can add figures of its own to `SchedulerStats`.
    """
    from vllm.v1.engine.core import EngineCore

    def accel_speedup(core: Any) -> tuple[float, float]:
        totals = core.scheduler.auto.speedup
        return totals.seconds_at_depth_0, totals.seconds

    EngineCore.accel_speedup = accel_speedup  # type: ignore[attr-defined]


def idle_at_the_agreed_depth() -> None:
    """Tell an idle data-parallel rank's workers how deep the other ranks draft.

    This can go when a dummy batch takes its number of drafts from the scheduler.
    """
    from vllm.v1.engine.core import DPEngineCoreProc

    stock = DPEngineCoreProc.execute_dummy_batch
    told_depth: int | None = None

    def execute_dummy_batch(core: Any) -> None:
        nonlocal told_depth
        if (depth := core.scheduler.auto.agreement.depth) != told_depth:
            core.collective_rpc("accel_set_idle_depth", args=(depth,))
            told_depth = depth
        stock(core)

    DPEngineCoreProc.execute_dummy_batch = execute_dummy_batch  # type: ignore[assignment]


@cache
def send_first_tokens_first() -> None:
    """Have a server send a prompt's first token before it launches more, if that token is ready.

    vLLM launches the next step first, to keep the device busy. But a token that is ready shows that
    the device waits for the host, and launching another prompt can take tens of milliseconds.
    This can go when the engine polls its oldest step.
    """
    from vllm.v1.engine.core import EngineCoreProc

    stock = EngineCoreProc.step_with_batch_queue

    def step_with_batch_queue(core: Any) -> tuple[Any, bool]:
        if not _first_token_is_ready(core):
            return stock(core)
        with patched(core.scheduler, "should_schedule", lambda: False):
            outputs, _ = stock(core)
        return outputs, True  # The engine sleeps after a call that executed nothing.

    EngineCoreProc.step_with_batch_queue = step_with_batch_queue


def _first_token_is_ready(core: Any) -> bool:
    # Data-parallel ranks must launch their steps together.
    if not core.batch_queue or core.vllm_config.parallel_config.data_parallel_size > 1:
        return False
    future, step, _ = core.batch_queue[-1]
    has_prompt = step.scheduled_new_reqs or 0 in step.scheduled_cached_reqs.num_output_tokens
    # Only a worker in this process shows when its tokens have reached the host.
    copied = getattr(getattr(future, "async_output", None), "copy_event", None)
    return bool(has_prompt and copied is not None and copied.query())
