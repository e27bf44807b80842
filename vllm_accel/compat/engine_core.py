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
