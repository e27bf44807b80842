"""In which order vLLM's own engine loop launches steps and reads them, under our patch."""

from collections import deque
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCoreProc
from vllm.v1.executor.uniproc_executor import AsyncOutputFuture

from vllm_accel.compat.engine_core import send_first_tokens_first
from vllm_accel.scheduling.messages import MeasuredOutput, WithMeasurements


def calls_of_one_step(holds, ready=True, ranks=1):
    send_first_tokens_first()
    step, core = SchedulerOutput.make_empty(), MagicMock(deferred_step=None, batch_queue_size=2)
    step.scheduled_new_reqs = [object()] if holds == "prompt" else []
    step.scheduled_cached_reqs.num_output_tokens = [5, 0 if holds == "chunk" else 1]
    tokens = SimpleNamespace(
        copy_event=SimpleNamespace(query=lambda: ready),
        get_output=lambda: MeasuredOutput(req_ids=[], req_id_to_index={}),
    )
    future = AsyncOutputFuture(WithMeasurements(tokens, lambda _: None), single_value=True)
    core.batch_queue = deque([(future, step, None)])
    core.vllm_config.parallel_config.data_parallel_size = ranks
    core.is_mm_encoder_only = core._wait_for_new_request.return_value = False
    core.scheduler.should_schedule = should_schedule = lambda: True
    core.scheduler.schedule.return_value.total_num_scheduled_tokens = 1
    core.scheduler.schedule.return_value.pending_structured_output_tokens = False

    _, executed = EngineCoreProc.step_with_batch_queue(core)

    assert executed and core.scheduler.should_schedule is should_schedule
    called = (name for name, *_ in core.scheduler.method_calls)
    return [name for name in called if name in ("schedule", "update_from_output")]


@pytest.mark.parametrize("holds", ["prompt", "chunk"])
def test_a_first_token_that_is_ready_leaves_before_the_next_launch(holds):
    assert calls_of_one_step(holds) == ["update_from_output"]


@pytest.mark.parametrize(
    "case",
    [{"holds": "decodes"}, {"holds": "prompt", "ready": False}, {"holds": "prompt", "ranks": 2}],
)
def test_otherwise_the_next_step_is_launched_first(case):
    assert calls_of_one_step(**case) == ["schedule", "update_from_output"]
