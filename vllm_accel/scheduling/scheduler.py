"""vLLM's schedulers, with the draft depth chosen by the policy.

Only the scheduler decides, and each rank gets the depth with its step, so ranks agree.
"""

import time
from collections import Counter
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import ModelRunnerOutput

from vllm_accel.config.options import MAX_VERIFIED_TOKENS, draft_depths
from vllm_accel.scheduling.costs import NO_TIME, CostModel, CostTable, Load
from vllm_accel.scheduling.messages import OutputWithCosts
from vllm_accel.scheduling.policy import DepthPolicy


def unmeasured_costs(depths: list[int], max_requests: int) -> CostTable:
    """For the first step, and for good on an engine that has no round graph to time."""
    return {
        depth: [(MAX_VERIFIED_TOKENS // (depth + 1) if depth else max_requests, NO_TIME)]
        for depth in depths
    }


class DepthLookup:
    """Takes the place of vLLM's table from batch size to depth."""

    def __init__(self, policy: DepthPolicy) -> None:
        self.policy = policy
        self.context = 0

    def __getitem__(self, num_requests: int) -> int:
        return self.policy.choose(Load(num_requests, self.context))


class AutoDepthScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        depths = draft_depths(self.vllm_config)
        costs = unmeasured_costs(depths, self.scheduler_config.max_num_seqs)
        self.depth_policy = DepthPolicy(depths[-1], costs)
        self.dynamic_sd_lookup: Any = DepthLookup(self.depth_policy)
        self._last_steady_depth: int | None = None
        self._last_output_time = 0.0

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        if isinstance(model_runner_output, OutputWithCosts):
            self.depth_policy.costs = CostModel(model_runner_output.costs)
        self._observe_cost(scheduler_output, model_runner_output)
        if drafts := scheduler_output.scheduled_spec_decode_tokens:
            replies = zip(
                model_runner_output.req_ids, model_runner_output.sampled_token_ids, strict=True
            )
            self.depth_policy.acceptance.observe(
                Counter(
                    (len(drafts[req_id]), len(tokens) - 1)
                    for req_id, tokens in replies
                    if tokens and req_id in drafts
                )
            )
        return super().update_from_output(scheduler_output, model_runner_output)

    def _observe_cost(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Between the outputs of two steady steps lies exactly one round."""
        now, depth = time.perf_counter(), step.num_spec_tokens_to_schedule
        contexts = step.scheduled_cached_reqs.num_computed_tokens
        if contexts:
            self.dynamic_sd_lookup.context = sum(contexts) // len(contexts)
        steady = (
            not step.scheduled_new_reqs
            and set(step.num_scheduled_tokens.values()) == {depth + 1}
            and all(output.sampled_token_ids)  # a prompt's chunk samples nothing
        )
        if steady and depth == self._last_steady_depth:
            load = Load(len(contexts), self.dynamic_sd_lookup.context)
            self.depth_policy.costs.observe(load, depth, now - self._last_output_time)
        self._last_steady_depth, self._last_output_time = depth if steady else None, now


class AsyncAutoDepthScheduler(AutoDepthScheduler, AsyncScheduler):
    pass
