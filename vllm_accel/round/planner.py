"""Decides whether a step can take the fast path, and in which shape. It changes nothing."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.observability.counters import PREFILL
from vllm_accel.round.batch import UNEVEN_DRAFTS, OffFastPath, RoundBatch
from vllm_accel.round.buffers import MAX_LOGPROBS
from vllm_accel.round.hooks import RoundHook
from vllm_accel.round.sampling import NUM_BUILT_IN_PROCESSORS, Sampling, level_of
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.target_pass import TargetPass
from vllm_accel.round.verify import Verifier
from vllm_accel.scheduling.messages import TreeStep
from vllm_accel.scheduling.shape import DraftShape


class BatchPlanner:
    def __init__(
        self,
        config: VllmConfig,
        req_states: RequestState,
        sampler: Sampler,
        target: TargetPass,
        verifier: Verifier,
        hooks: Sequence[RoundHook],
    ) -> None:
        self._config = config
        self._req_states = req_states
        self._sampler = sampler
        self._target = target
        self._verifier = verifier
        self._hooks = hooks
        self._levels = verifier.levels()
        self._tree_shapes = {shape for shape in target.shapes() if shape.is_tree}
        features = {
            "custom logits processors": len(sampler.logits_processors) > NUM_BUILT_IN_PROCESSORS,
            "trace replay": sampler.trace_replay_state is not None,
            "sampling masks": sampler.return_sampling_mask,
            "NaN counting": sampler.compute_nans,
        }
        # Set if every step of this engine needs vLLM's sampler.
        self.eager_sampler_reason = next((name for name, on in features.items() if on), None)

    def plan(self, step: SchedulerOutput, loaded: RoundBatch | None) -> RoundBatch:
        """The batch for `step`, which is `loaded` if that still fits. May raise `OffFastPath`."""
        if step.scheduled_new_reqs:
            raise OffFastPath(PREFILL)
        allowed_nodes = step.tree.nodes if isinstance(step, TreeStep) else 0
        if (
            loaded is not None
            and loaded.next_depth == step.num_spec_tokens_to_schedule
            and loaded.num_scheduled_tokens == step.num_scheduled_tokens
            and loaded.allowed_nodes == allowed_nodes
            and loaded.is_steady
        ):
            return loaded

        requests, states = step.scheduled_cached_reqs, self._req_states
        req_ids = list(requests.req_ids)
        idx_mapping = np.array([states.req_id_to_index[req_id] for req_id in req_ids], np.intp)
        num_computed = np.array(requests.num_computed_tokens)
        if (num_computed < states.prefill_len.np[idx_mapping]).any():
            raise OffFastPath(PREFILL)
        # A row with fewer drafts is padded with missing ones. So a round can draft deeper than
        # it verifies, and one that drafts less deep makes a few drafts that go unused.
        query_lens = np.array([step.num_scheduled_tokens[req_id] for req_id in req_ids])
        query_len = max(int(query_lens.max()), step.num_spec_tokens_to_schedule + 1)
        if query_lens.min() < query_len:
            self._check_padding(num_computed, query_lens, query_len)
        num_loras = sum(hook.count_loras(req_ids) for hook in self._hooks)
        shape = self._target.smallest_chain(len(req_ids), query_len, num_loras)
        if shape is None:
            raise OffFastPath("batch beyond the capture plan")

        logprobs = self._sampler.get_logprobs_dims(idx_mapping)
        needed = max(
            level_of(self._sampler, idx_mapping),
            Sampling.FULL if step.has_structured_output_requests else Sampling.RAW,
            Sampling.RAW if logprobs is None else Sampling.LOGPROBS,
        )
        level = next(level for level in self._levels if level >= needed)
        eager_sampler_reason = self._why_eager_sampler(shape, level, logprobs)
        tree = replace(shape, drafts=DraftShape(shape.drafts.depth, allowed_nodes))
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
            drafted_nodes=allowed_nodes if drafts_trees else 0,
            level=level,
            num_logprobs=logprobs[0] if logprobs else None,
            has_grammar=step.has_structured_output_requests,
            eager_sampler_reason=eager_sampler_reason,
        )

    def _check_padding(
        self, num_computed: np.ndarray, query_lens: np.ndarray, query_len: int
    ) -> None:
        """Missing drafts are tokens that the scheduler does not know of, so they need room."""
        config = self._config
        if num_computed.max() + query_len > config.model_config.max_model_len:
            raise OffFastPath("a request at the length limit")
        if query_len - query_lens.min() > config.num_lookahead_tokens:
            raise OffFastPath(UNEVEN_DRAFTS)
        if config.model_config.is_hybrid:  # The last token chooses the recurrent state's block.
            block_size = config.cache_config.mamba_block_size or config.cache_config.block_size
            last, padded = num_computed + query_lens - 1, num_computed + query_len - 1
            if (last // block_size != padded // block_size).any():
                raise OffFastPath(UNEVEN_DRAFTS)

    def _why_eager_sampler(
        self, shape: RoundShape, level: Sampling, logprobs: tuple[int, int] | None
    ) -> str | None:
        if self.eager_sampler_reason:
            return self.eager_sampler_reason
        num_logprobs, num_token_ids = logprobs or (0, 0)
        if num_token_ids:
            return "logprob_token_ids"
        if num_logprobs > MAX_LOGPROBS:
            return f"more than {MAX_LOGPROBS} logprobs"
        # An LM head's adapters are listed from the batch's first row.
        if shape.num_loras and len(self._verifier.chunks(shape, level)) > 1:
            return "LoRA in a batch too wide to verify at once"
        return None
