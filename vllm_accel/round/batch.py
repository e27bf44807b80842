"""Decides whether a step can take the fast path, and in which shape. It changes nothing."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_accel.observability.counters import PREFILL
from vllm_accel.round.buffers import MAX_LOGPROBS
from vllm_accel.round.parts import RunnerParts
from vllm_accel.round.sampling import NUM_BUILT_IN_PROCESSORS, Sampling, level_of
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.verify import Verifier
from vllm_accel.scheduling.messages import TreeStep


@dataclass(frozen=True, eq=False)
class RoundBatch:
    """The requests of a round. Steps share one until a request joins or leaves."""

    num_scheduled_tokens: dict[str, int]
    next_depth: int  # how many drafts the scheduler will verify in the next step
    req_ids: list[str]
    idx_mapping: np.ndarray  # [num_reqs]
    num_drafts: np.ndarray  # [num_reqs], at most the shape's depth
    shape: RoundShape
    allowed_nodes: int  # the largest tree that the scheduler has reserved slots for
    drafted_nodes: int  # of the trees that this round drafts, or 0 for chains
    level: Sampling
    num_logprobs: int | None
    has_grammar: bool
    # Why vLLM's sampler must run in place of the verify graph, if it must.
    eager_sampler_reason: str | None

    @cached_property
    def draft_shape(self) -> RoundShape:
        """The shape of the round that this one drafts for."""
        rows, depth = self.shape.rows, self.shape.draft_depth
        return RoundShape(rows, 1 + (self.drafted_nodes or depth), depth)

    @cached_property
    def is_steady(self) -> bool:
        """Whether the next step can use this batch again, if it schedules the same tokens."""
        unpadded = (self.num_drafts == self.shape.draft_depth).all()
        return bool(unpadded and self.shape.without_loras == self.draft_shape)


def changes_requests(step: SchedulerOutput) -> bool:
    """Whether the runner must record more of `step` than its requests' new lengths."""
    return bool(
        any(step.scheduled_cached_reqs.new_block_ids)
        or step.scheduled_new_reqs
        or step.finished_req_ids
        or step.preempted_req_ids
        or step.new_block_ids_to_zero
        or step.kv_cache_block_copies
        or step.free_encoder_mm_hashes
        or step.encoder_input_updates
    )


class BatchPlanner:
    def __init__(self, parts: RunnerParts, verifier: Verifier) -> None:
        self._parts, self._verifier, self._levels = parts, verifier, verifier.levels()
        self._tree_shapes = {shape for shape in parts.target.shapes() if shape.is_tree}
        sampler = parts.sampler
        features = {
            "custom logits processors": len(sampler.logits_processors) > NUM_BUILT_IN_PROCESSORS,
            "trace replay": sampler.trace_replay_state is not None,
            "sampling masks": sampler.return_sampling_mask,
            "NaN counting": sampler.compute_nans,
        }
        # Set if every step of this engine needs vLLM's sampler.
        self.eager_sampler_reason = next((name for name, on in features.items() if on), None)

    def plan(self, step: SchedulerOutput, loaded: RoundBatch | None) -> RoundBatch | str:
        """The batch for `step`, which is `loaded` if that still fits, or why there is none."""
        if step.scheduled_new_reqs:
            return PREFILL
        if step.has_sync_kv_loads:
            return "a KV connector loads blocks"
        allowed_nodes = step.tree.nodes if isinstance(step, TreeStep) else 0
        if (
            loaded is not None
            and loaded.next_depth == step.num_spec_tokens_to_schedule
            and loaded.num_scheduled_tokens == step.num_scheduled_tokens
            and loaded.allowed_nodes == allowed_nodes
            and loaded.is_steady
        ):
            return loaded

        parts, requests = self._parts, step.scheduled_cached_reqs
        req_ids, states = list(requests.req_ids), parts.req_states
        idx_mapping = np.array([states.req_id_to_index[req_id] for req_id in req_ids], np.intp)
        num_computed = np.array(requests.num_computed_tokens)
        if (num_computed < states.prefill_len.np[idx_mapping]).any():
            return PREFILL
        # A row with fewer drafts is padded with missing ones. So a round can draft deeper than
        # it verifies, and one that drafts less deep makes a few drafts that go unused.
        query_lens = np.array([step.num_scheduled_tokens[req_id] for req_id in req_ids])
        query_len = max(int(query_lens.max()), step.num_spec_tokens_to_schedule + 1)
        if query_lens.min() < query_len and (
            why := self._cannot_pad(num_computed, query_lens, query_len)
        ):
            return why
        num_loras = parts.runner.count_loras(req_ids)
        shape = parts.target.smallest_chain(len(req_ids), query_len, num_loras)
        if shape is None:
            return "batch beyond the capture plan"

        logprobs = parts.sampler.get_logprobs_dims(idx_mapping)
        needed = max(
            level_of(parts.sampler, idx_mapping),
            Sampling.FULL if step.has_structured_output_requests else Sampling.RAW,
            Sampling.RAW if logprobs is None else Sampling.LOGPROBS,
        )
        level = next(level for level in self._levels if level >= needed)
        eager_sampler_reason = self.eager_sampler_reason or self._reason(shape, level, logprobs)
        tree = replace(shape, verify_len=allowed_nodes + 1)
        drafts_trees = tree in self._tree_shapes and not eager_sampler_reason
        # Trees are verified only if the last step drafted one for each of these requests.
        has_trees = loaded and loaded.drafted_nodes and set(req_ids) <= set(loaded.req_ids)
        if drafts_trees and has_trees and query_lens.min() == query_len:
            shape = tree
        return RoundBatch(
            num_scheduled_tokens=step.num_scheduled_tokens,
            next_depth=step.num_spec_tokens_to_schedule,
            req_ids=req_ids,
            idx_mapping=idx_mapping,
            num_drafts=query_lens - 1,
            shape=shape,
            allowed_nodes=allowed_nodes,
            drafted_nodes=allowed_nodes * drafts_trees,
            level=level,
            num_logprobs=logprobs and logprobs[0],
            has_grammar=step.has_structured_output_requests,
            eager_sampler_reason=eager_sampler_reason,
        )

    def _cannot_pad(
        self, num_computed: np.ndarray, query_lens: np.ndarray, query_len: int
    ) -> str | None:
        """Why a round cannot take tokens that the scheduler does not know of, if it cannot."""
        config, uneven = self._parts.config, "uneven or changing draft counts"
        if num_computed.max() + query_len > config.model_config.max_model_len:
            return "a request at the length limit"
        if config.parallel_config.data_parallel_size > 1:  # the ranks compare scheduled counts
            return uneven
        if config.model_config.is_hybrid:  # the last token chooses the recurrent state's block
            block_size = config.cache_config.mamba_block_size or config.cache_config.block_size
            last, padded = num_computed + query_lens - 1, num_computed + query_len - 1
            if (last // block_size != padded // block_size).any():
                return uneven
        return uneven if query_len - query_lens.min() > config.num_lookahead_tokens else None

    def _reason(
        self, shape: RoundShape, level: Sampling, logprobs: tuple[int, int] | None
    ) -> str | None:
        num_logprobs, num_token_ids = logprobs or (0, 0)
        if num_token_ids:
            return "logprob_token_ids"
        if num_logprobs > MAX_LOGPROBS:
            return f"more than {MAX_LOGPROBS} logprobs"
        # An LM head's adapters are listed from the batch's first row.
        if shape.num_loras and len(self._verifier.chunks(shape, level)) > 1:
            return "LoRA in a batch too wide to verify at once"
        return None
