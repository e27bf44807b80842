"""Which intervals between vLLM's outputs the scheduler takes for the cost of a round."""

from unittest.mock import Mock, patch

import pytest
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_accel.scheduling.scheduler import AutoDepthScheduler, TreeScheduler

DEPTH = 3


def step_of(*query_lens):
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens = {str(row): tokens for row, tokens in enumerate(query_lens)}
    step.scheduled_cached_reqs.num_computed_tokens = [100] * len(query_lens)
    step.num_spec_tokens_to_schedule = DEPTH
    return step


@pytest.mark.parametrize(("launched", "timed"), [((4,), 1), ((4, 900), 0)], ids=["round", "prompt"])
def test_a_round_is_not_charged_for_launching_the_next_steps_prompt(launched, timed):
    scheduler = object.__new__(AutoDepthScheduler)
    scheduler.depth_policy, scheduler.speedup, scheduler.num_spec_tokens = Mock(), Mock(), DEPTH
    scheduler._last_steady_drafts, scheduler._last_output_time = DEPTH, 0.0
    with patch.object(TreeScheduler, "schedule", return_value=step_of(*launched)):
        scheduler.schedule()
    output = ModelRunnerOutput(req_ids=["0"], sampled_token_ids=[[7, 8]])
    scheduler._observe_cost(step_of(DEPTH + 1), output, tree_nodes=0)
    assert scheduler.depth_policy.costs.observe.call_count == timed
