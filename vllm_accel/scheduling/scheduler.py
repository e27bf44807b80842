"""vLLM's schedulers, with the draft depth and the tree's size chosen for each step.

Only the scheduler decides, and each rank gets the choice with its step, so ranks agree.
"""

import time
from collections import Counter
from typing import Any

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY, MultiModalRegistry
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager

from vllm_accel.compat import engine_core as engine_core_compat
from vllm_accel.config.options import (
    MAX_TREE_NODES,
    MAX_VERIFIED_TOKENS,
    SpeculationOptions,
    draft_depths,
)
from vllm_accel.scheduling.costs import NO_TIME, CostModel, CostTable, Load
from vllm_accel.scheduling.messages import TRIAL_STEPS, Measurements, TreeStep, measurements_of
from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.salts import SaltScheduler
from vllm_accel.scheduling.short_prompts import ShortPromptScheduler
from vllm_accel.scheduling.speedup import RareAcceptanceWarning, SpeedupTotals

# The cache slots past a step's scheduled tokens that verifying a tree, or drafting one, may use.
TREE_LOOKAHEAD = MAX_TREE_NODES + 1


def unmeasured_costs(depths: list[int], max_requests: int) -> CostTable:
    """For the first step, and for good on an engine that has no fast path to time."""
    return {
        depth: [(MAX_VERIFIED_TOKENS // (depth + 1) if depth else max_requests, NO_TIME)]
        for depth in depths
    }


class TreeScheduler(SaltScheduler):
    """Reserves cache slots for a tree, and tells the worker in which steps it may use one."""

    num_lookahead_tokens: int

    def __init__(
        self,
        vllm_config: VllmConfig,
        kv_cache_config: KVCacheConfig,
        structured_output_manager: StructuredOutputManager,
        block_size: int,
        hash_block_size: int | None = None,
        mm_registry: MultiModalRegistry = MULTIMODAL_REGISTRY,
        include_finished_set: bool = False,
        collect_stats: bool = False,
    ) -> None:
        super().__init__(
            vllm_config,
            kv_cache_config,
            structured_output_manager,
            block_size,
            hash_block_size,
            mm_registry,
            include_finished_set,
            collect_stats,
        )
        self._init_drafting()

    def _init_drafting(self) -> None:
        self._chain_lookahead = self.num_lookahead_tokens
        self.tree_nodes = SpeculationOptions.of(self.vllm_config).tree_nodes or 0
        self.max_tree_requests = MAX_VERIFIED_TOKENS // (self.tree_nodes + 1)
        self.trees_fit = False

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        # A grammar's masks and a thinking budget are made for one chain.
        room = self.max_model_len - self.num_spec_tokens - 1 - TREE_LOOKAHEAD
        self.trees_fit = 0 < len(self.running) <= self.max_tree_requests and all(
            request.num_computed_tokens <= room
            and not request.use_structured_output
            and request.sampling_params is not None
            and request.sampling_params.thinking_token_budget is None
            for request in self.running
        )
        self.num_lookahead_tokens = max(self._chain_lookahead, TREE_LOOKAHEAD * self.trees_fit)
        step = super().schedule(throttle_prefills)
        if self.trees_fit and self.tree_nodes and step.total_num_scheduled_tokens:
            return TreeStep(**vars(step), tree_nodes=self.tree_nodes)
        return step


class DepthLookup:
    """Takes the place of vLLM's table from batch size to depth."""

    def __init__(self, scheduler: "AutoDepthScheduler") -> None:
        self._scheduler = scheduler

    def __getitem__(self, num_requests: int) -> int:
        scheduler, policy = self._scheduler, self._scheduler.depth_policy
        drafts = policy.choose(Load(num_requests, scheduler.mean_context), scheduler.trees_fit)
        scheduler.tree_nodes = drafts if drafts > policy.max_depth else 0
        return min(drafts, policy.max_depth)


class AutoDepthScheduler(TreeScheduler):
    def _init_drafting(self) -> None:
        super()._init_drafting()
        depths = draft_depths(self.vllm_config)
        costs = unmeasured_costs(depths, self.scheduler_config.max_num_seqs)
        self.depth_policy = DepthPolicy(depths[-1], costs)
        self.dynamic_sd_lookup: Any = DepthLookup(self)
        self.mean_context = 0
        self.max_tree_requests = 0  # until the worker has timed its trees
        self._last_steady_drafts: int | None = None
        self._last_output_time = 0.0
        self._launched_a_prompt = False
        self.speedup = SpeedupTotals()
        speculative = self.vllm_config.speculative_config
        assert speculative is not None
        self._rare_acceptance = RareAcceptanceWarning(str(speculative.model))
        engine_core_compat.answer_speedup_calls()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        step = super().schedule(throttle_prefills)
        widest = max(step.num_scheduled_tokens.values(), default=0)
        self._launched_a_prompt = bool(step.scheduled_new_reqs) or widest > self.num_spec_tokens + 1
        return step

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> Any:
        step, output, policy = scheduler_output, model_runner_output, self.depth_policy
        measured = measurements_of(output)
        if measured.costs:
            policy.costs = CostModel(measured.costs)
            trees = (row for drafts, row in measured.costs.items() if drafts > policy.max_depth)
            self.max_tree_requests = max((row[-1][0] for row in trees), default=0)
        if step.total_num_scheduled_tokens:
            self._observe_cost(step, output, measured.tree_nodes)
            self._observe_acceptance(step, output, measured)
        return super().update_from_output(step, output)

    def _observe_acceptance(
        self, step: SchedulerOutput, output: ModelRunnerOutput, measured: Measurements
    ) -> None:
        drafts, policy = step.scheduled_spec_decode_tokens, self.depth_policy
        if measured.tried:
            policy.observe_trials(measured.tried, measured.accepted, TRIAL_STEPS)
        accepted = [len(tokens) - 1 for tokens in output.sampled_token_ids]
        if measured.tree_nodes:
            rows = len(accepted)
            chain_tokens = rows + sum(measured.chain_accepted)
            policy.tree_gain.observe(measured.tree_nodes, rows + sum(accepted), chain_tokens)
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
        self._rare_acceptance.observe(policy.depth, policy.acceptance)

    def _observe_cost(
        self, step: SchedulerOutput, output: ModelRunnerOutput, tree_nodes: int
    ) -> None:
        """Between the outputs of two steady steps lies exactly one round."""
        now, depth = time.perf_counter(), step.num_spec_tokens_to_schedule
        contexts, replies = step.scheduled_cached_reqs.num_computed_tokens, output.sampled_token_ids
        # A prompt's chunk samples nothing.
        has_prompt = bool(step.scheduled_new_reqs) or not all(replies)
        if contexts:
            self.mean_context = sum(contexts) // len(contexts)
            self.depth_policy.prompt_rate.observe(has_prompt, sum(map(len, replies)) / len(replies))
        steady = not has_prompt and set(step.num_scheduled_tokens.values()) == {depth + 1}
        drafts = tree_nodes or depth
        # A step that drafts trees but has none to verify costs what neither kind does.
        steady &= bool(tree_nodes) == isinstance(step, TreeStep)
        # The engine launches the next step before it reads this output, and launching a prompt
        # can take longer than a round. Deep rounds meet prompts more often, and would look slow.
        steady &= not self._launched_a_prompt
        if steady and drafts == self._last_steady_drafts:
            load, costs = Load(len(contexts), self.mean_context), self.depth_policy.costs
            costs.observe(load, drafts, now - self._last_output_time)
            tokens_each = sum(map(len, replies)) / len(replies)
            self.speedup.add(costs.seconds_by_depth(load), drafts, tokens_each)
        self._last_steady_drafts, self._last_output_time = drafts if steady else None, now


class AsyncShortPromptScheduler(ShortPromptScheduler, AsyncScheduler):
    pass


class AsyncSaltScheduler(SaltScheduler, AsyncScheduler):
    pass


class AsyncTreeScheduler(TreeScheduler, AsyncScheduler):
    pass


class AsyncAutoDepthScheduler(AutoDepthScheduler, AsyncScheduler):
    pass
