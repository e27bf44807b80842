"""The scheduler's part under `method: auto`: it asks the policy, and reports each step to it."""

import time
from collections import Counter

from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_accel.backends.base import current_backend
from vllm_accel.config.lookup import LOOKUP
from vllm_accel.config.options import MAX_VERIFIED_TOKENS, SpeculationOptions, draft_depths
from vllm_accel.scheduling.costs import NO_TIME, CostModel, CostTable, Load
from vllm_accel.scheduling.messages import (
    TRIAL_STEPS,
    Measurements,
    draft_shape_of,
    measurements_of,
)
from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.ranks import DepthAgreement
from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape
from vllm_accel.scheduling.speedup import RareAcceptanceWarning, SpeedupTotals
from vllm_accel.scheduling.trees import LOOKUP_FIRST_GUESS

# A worker that can run trees verifies one in the second step that allows it. After this many such
# steps with none, something in the batch rules them out, such as a need for vLLM's sampler.
MAX_STEPS_WITHOUT_TREE = 4


def unmeasured_costs(depths: list[int], max_requests: int) -> CostTable:
    """For the first step, and for good on an engine that has no fast path to time."""
    return {
        DraftShape.chain(depth): [
            (MAX_VERIFIED_TOKENS // (depth + 1) if depth else max_requests, NO_TIME)
        ]
        for depth in depths
    }


def _waits_only_for_tokens(config: VllmConfig) -> bool:
    """Whether the rest of a round's time is the host's own work, as `CostModel` takes it to be."""
    return not (
        current_backend().needs_host_lengths(config)
        or config.kv_transfer_config is not None
        or config.parallel_config.data_parallel_size > 1
        # A worker process waits for its tokens in one thread while it launches in another.
        or config.parallel_config.distributed_executor_backend not in ("uni", "external_launcher")
    )


class AutoDepth:
    """Also takes the place of vLLM's table from batch size to depth."""

    def __init__(self, config: VllmConfig) -> None:
        speculative, depths = config.speculative_config, draft_depths(config)
        assert speculative is not None
        costs = unmeasured_costs(depths, config.scheduler_config.max_num_seqs)
        parallel, steps_per_choice = config.parallel_config, 1
        self.agreement: DepthAgreement | None = None
        if parallel.data_parallel_size > 1 and config.model_config.is_moe:
            steps_per_choice = parallel.dp_sync_interval
            self.agreement = DepthAgreement(steps_per_choice)
        self.policy = DepthPolicy(depths[-1], costs, steps_per_choice)
        if speculative.model == LOOKUP and not SpeculationOptions.of(config).successors:
            self.policy.tree_gain.first_guess = LOOKUP_FIRST_GUESS
        self.speedup = SpeedupTotals()
        self.choice = NO_DRAFTS  # for the step that is being scheduled
        self.max_tree_requests = 0  # until the worker has timed its trees
        self._rare_acceptance = RareAcceptanceWarning(str(speculative.model))
        # Imposed acceptance gives a tree's side branches nothing.
        self._trees_can_gain = speculative.rejection_sample_method != "synthetic"
        self._measures_host = _waits_only_for_tokens(config)
        self._has_scheduler_per_rank = parallel.distributed_executor_backend == "external_launcher"
        self._has_fast_path = False  # until the worker has timed it
        self._trees_fit = self._prefills_only = False
        self._steps_without_tree = 0
        self._mean_context = 0
        self._last_steady_shape: DraftShape | None = None
        self._last_output_time = 0.0
        self._launched_a_prompt = False

    def before_schedule(self, trees_fit: bool, prefills_only: bool = False) -> None:
        self._trees_fit, self._prefills_only = trees_fit, prefills_only
        # A step of only prefills keeps the last depth, as its requests join that decode batch next.
        self.choice = DraftShape.chain(self.choice.depth) if prefills_only else NO_DRAFTS

    def __getitem__(self, num_requests: int) -> int:
        if self._prefills_only:
            return self.choice.depth
        if self.agreement:
            self.choice = DraftShape.chain(self.agreement.depth)
        elif self._has_scheduler_per_rank:
            # These schedule the same steps, but their clocks differ. The first one decides.
            self.choice = get_tp_group().broadcast_object(self.choose(num_requests))
        else:
            self.choice = self.choose(num_requests)
        return self.choice.depth

    def choose(self, num_requests: int) -> DraftShape:
        """What this scheduler would draft, were it alone."""
        trees = (
            self._trees_fit
            and self._trees_can_gain
            and self._steps_without_tree < MAX_STEPS_WITHOUT_TREE
        )
        return self.policy.choose(Load(num_requests, self._mean_context), trees)

    def after_schedule(self, step: SchedulerOutput) -> None:
        widest = max(step.num_scheduled_tokens.values(), default=0)
        self._launched_a_prompt = (
            bool(step.scheduled_new_reqs) or widest > self.policy.max_depth + 1
        )

    def observe(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        measured = measurements_of(output)
        if measured.costs:
            self.policy.costs, self._has_fast_path = CostModel(measured.costs), True
            self.max_tree_requests = max(
                (row[-1][0] for shape, row in measured.costs.items() if shape.is_tree), default=0
            )
        if step.finished_req_ids or measured.tree:
            self._steps_without_tree = 0
        if not step.total_num_scheduled_tokens:
            return
        # A prompt's chunk samples nothing.
        has_prompt = bool(step.scheduled_new_reqs) or not all(output.sampled_token_ids)
        if draft_shape_of(step).is_tree and not measured.tree and not has_prompt:
            self._steps_without_tree += 1
        self._observe_cost(step, output, measured, has_prompt)
        self._observe_acceptance(step, output, measured)

    def _observe_cost(
        self,
        step: SchedulerOutput,
        output: ModelRunnerOutput,
        measured: Measurements,
        has_prompt: bool,
    ) -> None:
        """Between the outputs of two steady steps lies exactly one round."""
        now, shape, replies = time.perf_counter(), draft_shape_of(step), output.sampled_token_ids
        contexts = step.scheduled_cached_reqs.num_computed_tokens
        tokens_each = sum(map(len, replies)) / max(len(replies), 1)
        if contexts:
            self._mean_context = sum(contexts) // len(contexts)
            self.policy.prompt_rate.observe(has_prompt, tokens_each)
        steady = (
            not has_prompt
            # It verified the shape that it drafts.
            and set(step.num_scheduled_tokens.values()) == {shape.depth + 1}
            and (measured.tree or DraftShape.chain(shape.depth)) == shape
            # The engine launches the next step before it reads this output, and launching a prompt
            # can outlast a round. Deep rounds meet prompts more often, and would look slow.
            and not self._launched_a_prompt
        )
        requests = len(contexts)
        if self.agreement and self._has_fast_path:
            # Only the worker knows whether the other ranks were decoding, and how many requests.
            requests, steady = measured.rows, steady and measured.rows > 0
        if steady and shape == self._last_steady_shape:
            load, costs = Load(requests, self._mean_context), self.policy.costs
            # The host fills a grammar's mask for each draft, so its time is no floor for others.
            measures_host = self._measures_host and not step.has_structured_output_requests
            waited = measured.waited if measures_host else None
            costs.observe(load, shape, now - self._last_output_time, waited)
            self.speedup.add(costs.seconds_by_shape(load), shape, tokens_each)
        self._last_steady_shape, self._last_output_time = shape if steady else None, now

    def _observe_acceptance(
        self, step: SchedulerOutput, output: ModelRunnerOutput, measured: Measurements
    ) -> None:
        drafts, policy = step.scheduled_spec_decode_tokens, self.policy
        if measured.tried:
            policy.observe_trials(measured.tried, measured.accepted, TRIAL_STEPS)
        accepted = [len(tokens) - 1 for tokens in output.sampled_token_ids]
        if measured.tree:
            rows = len(accepted)
            chain_tokens = rows + sum(measured.chain_accepted)
            policy.tree_gain.observe(measured.tree, rows + sum(accepted), chain_tokens)
            accepted = measured.chain_accepted
        if policy.has_trials:
            return
        results = Counter(
            (len(drafts[req_id]), count)
            for req_id, count in zip(output.req_ids, accepted, strict=True)
            if count >= 0 and req_id in drafts
        )
        if results:
            policy.acceptance.observe(results)
        self._rare_acceptance.observe(policy.shape, policy.acceptance)
