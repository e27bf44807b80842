"""vLLM's scheduler, with the drafts chosen for each step, and with slots for trees."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig
from vllm.multimodal import MULTIMODAL_REGISTRY, MultiModalRegistry
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager

from vllm_accel.compat import engine_core as engine_core_compat
from vllm_accel.config.options import MAX_TREE_NODES, MAX_VERIFIED_TOKENS, SpeculationOptions
from vllm_accel.scheduling.auto_depth import AutoDepth
from vllm_accel.scheduling.messages import TreeStep
from vllm_accel.scheduling.ranks import ABSTAIN, Vote
from vllm_accel.scheduling.salts import with_salt
from vllm_accel.scheduling.shape import DraftShape
from vllm_accel.scheduling.short_prompts import remove_padding_from_prompts

# The cache slots past a step's scheduled tokens that verifying a tree, or drafting one, may use.
TREE_LOOKAHEAD = MAX_TREE_NODES + 1
# From this many decoding requests, a hybrid model's prefills get steps of their own. On an H200
# that lost with 8 requests in flight, and gained with 32.
MIN_REQUESTS_TO_SEPARATE = 24


class AutoDepthScheduler(Scheduler):
    """Serves every engine that needs more than vLLM's scheduler, whatever its method."""

    num_lookahead_tokens: int
    dynamic_sd_lookup: Any
    prefill_capacity_bound: bool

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
        options = SpeculationOptions.of(vllm_config)
        self._sends_salts = options.lookup_scope == "server"
        self._chain_lookahead = self.num_lookahead_tokens
        self._fixed_shape = DraftShape(
            depth=self.num_spec_tokens, nodes=max(options.tree_nodes or 0, self.num_spec_tokens)
        )
        self._may_separate_prefills = (
            options.auto_depth
            and vllm_config.model_config.is_hybrid
            # Each feature below has its own rule for the step in which a request runs.
            and vllm_config.parallel_config.data_parallel_size == 1
            and vllm_config.parallel_config.pipeline_parallel_size == 1
            and vllm_config.scheduler_config.prefill_schedule_interval == 1
            and self.connector is None
        )
        self._decode_steps_owed = 0
        self.auto: AutoDepth | None = None
        if options.auto_depth:
            self.auto = self.dynamic_sd_lookup = AutoDepth(vllm_config)
            engine_core_compat.answer_speedup_calls()
            if self.auto.agreement:
                engine_core_compat.idle_at_the_agreed_depth()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        prefills_only = False
        if self._decode_steps_owed:
            self._decode_steps_owed -= 1
            # vLLM throttles no prefill while `prefill_capacity_bound` is set.
            throttle_prefills, self.prefill_capacity_bound = True, False
        elif self._may_separate_prefills:
            prefills_only = self._hold_decodes_for_prefills()
        trees_fit = self._trees_fit()
        self.num_lookahead_tokens = max(self._chain_lookahead, TREE_LOOKAHEAD if trees_fit else 0)
        if self.auto:
            self.auto.before_schedule(trees_fit, prefills_only)
        step = super().schedule(throttle_prefills)
        if prefills_only:
            # Launching a prefill's step can take the host longer than the device takes to run it.
            # With a full KV cache the prompts queue anyway, so they share half as many launches.
            self._decode_steps_owed = 2 if self.prefill_kv_stopped else 1
        if self.auto:
            self.auto.after_schedule(step)
        if self._sends_salts:
            step.scheduled_new_reqs = [
                with_salt(request, self.requests[request.req_id].cache_salt)
                for request in step.scheduled_new_reqs
            ]
        shape = self.auto.choice if self.auto else self._fixed_shape
        if trees_fit and shape.is_tree and step.total_num_scheduled_tokens:
            return TreeStep(**vars(step), tree=shape)
        return step

    def _hold_decodes_for_prefills(self) -> bool:
        """Leave a wide batch's decodes out of the next step, if that step will have a prefill.

        A hybrid model's mixed step cannot replay a full graph, and a wide batch gains little from
        sharing one read of the weights with a prefill. In separate steps the decodes stay on the
        fast path, and a first token waits behind shorter steps.
        """
        decodes = [request for request in self.running if not request.is_prefill_chunk]
        if len(decodes) < MIN_REQUESTS_TO_SEPARATE:
            return False
        if len(decodes) == len(self.running) and not self._can_admit_a_request():
            return False
        for request in decodes:
            request.next_decode_eligible_step = self.current_step + 2
        return True

    def _can_admit_a_request(self) -> bool:
        """If this is wrong, the device idles through one empty step."""
        if not self.waiting or len(self.running) >= self.max_num_active_reqs:
            return False
        request, cache = self.waiting.peek_request(), self.kv_cache_manager
        # vLLM passes over a request that is blocked, as one is while its grammar compiles.
        if request in self.deferred_waiting or request.use_structured_output:
            return False
        blocks: int = self._request_remaining_blocks(request) + cache.watermark_blocks
        return blocks <= int(cache.block_pool.get_num_free_blocks())

    def _trees_fit(self) -> bool:
        if self.auto:
            max_requests = self.auto.max_tree_requests
        elif self._fixed_shape.is_tree:
            max_requests = MAX_VERIFIED_TOKENS // (self._fixed_shape.nodes + 1)
        else:
            return False
        room = self.max_model_len - self.num_spec_tokens - 1 - TREE_LOOKAHEAD
        # A grammar's masks and a thinking budget are made for one chain.
        return 0 < len(self.running) <= max_requests and all(
            request.num_computed_tokens <= room
            and not request.use_structured_output
            and request.sampling_params is not None
            and request.sampling_params.thinking_token_budget is None
            for request in self.running
        )

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.scheduled_new_reqs and self.vllm_config.model_config.is_hybrid:
            remove_padding_from_prompts(scheduler_output)
        super()._update_after_schedule(scheduler_output)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.auto:
            self.auto.observe(scheduler_output, model_runner_output)
        return super().update_from_output(scheduler_output, model_runner_output)

    def collect_dp_state(self) -> Sequence[float] | None:
        """Any answer but None makes the ranks compare notes, so we vote only when they would."""
        state = super().collect_dp_state()
        if not (self.auto and self.auto.agreement):
            return state
        vote = self.auto.agreement.vote(len(self.running), self.auto.choose)
        if state is None:
            return vote
        return [*state, *(vote or ABSTAIN)]

    def update_dp_state(self, scheduler_states: list[list[float]], all_idle: bool) -> None:
        if self.auto and self.auto.agreement:
            size = len(Vote._fields)
            votes = [Vote(*map(int, state[-size:])) for state in scheduler_states]
            self.auto.agreement.count(votes, all_idle)
            scheduler_states = [state[:-size] for state in scheduler_states]
        super().update_dp_state(scheduler_states, all_idle)


class AsyncAutoDepthScheduler(AutoDepthScheduler, AsyncScheduler):
    pass
