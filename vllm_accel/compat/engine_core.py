"""Patches of vLLM's engine core."""

from typing import Any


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
