"""Runs the steps that fit a round: inputs, the target's own graph, verify, draft."""

from collections.abc import Sequence

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.cudagraph_utils import make_cudagraph_stats
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler

from vllm_accel.observability.counters import StepCounters
from vllm_accel.round.batch import RoundBatch, changes_requests
from vllm_accel.round.buffers import RoundBuffers
from vllm_accel.round.capture import RoundGraphs, ShapeDescriptor
from vllm_accel.round.eager_sampler import EagerSampling
from vllm_accel.round.hooks import RoundHook
from vllm_accel.round.output import HostCopies, RoundOutput
from vllm_accel.round.planner import BatchPlanner
from vllm_accel.round.sampling import Sampling
from vllm_accel.scheduling.messages import MeasuredOutput


class Round:
    """For each step, call `plan` and `run_target`, and then `finish` or `finish_with`."""

    def __init__(
        self,
        *,
        config: VllmConfig,
        planner: BatchPlanner,
        graphs: RoundGraphs,
        eager_sampling: EagerSampling,
        hooks: Sequence[RoundHook],
        buffers: RoundBuffers,
        draft_tokens_handler: DraftTokensHandler,
        stream: torch.Stream,
        counters: StepCounters,
    ) -> None:
        self.planner = planner
        self.graphs = graphs
        self._inputs = graphs.inputs
        self._eager_sampling = eager_sampling
        self._hooks = hooks
        self._buffers = buffers
        self._draft_tokens_handler = draft_tokens_handler
        self._stream = stream
        self._counters = counters
        self._reports_graph_stats = config.observability_config.cudagraph_metrics
        self._copies = HostCopies(buffers.packed_output, config.max_concurrent_batches)
        self._loaded: RoundBatch | None = None  # the batch in the buffers
        self._is_new_batch = False
        # The step and its batch, between the two halves of a round.
        self.in_progress: tuple[SchedulerOutput, RoundBatch] | None = None

    def plan(self, step: SchedulerOutput) -> RoundBatch:
        """Take `step`, or raise `OffFastPath`."""
        batch = self.planner.plan(step, self._loaded)
        for hook in self._hooks:
            batch = hook.admit(step, batch)
        for hook in self._hooks:
            hook.before_bookkeeping(step)
        return batch

    def needs_bookkeeping(self, step: SchedulerOutput, batch: RoundBatch) -> bool:
        """Whether vLLM's bookkeeping for `step` would change anything that the round reads."""
        return (
            batch is not self._loaded
            or batch.has_grammar
            or batch.eager_sampler_reason is not None
            or changes_requests(step)
        )

    def release_batch(self) -> None:
        """Another path is about to use vLLM's input buffers."""
        self._loaded = None

    def run_target(self, step: SchedulerOutput, batch: RoundBatch) -> None:
        shape, is_new = batch.shape, batch is not self._loaded
        if is_new:
            self._buffers.load_batch(batch.idx_mapping, batch.num_drafts)
            for hook in self._hooks:
                hook.on_batch_loaded(batch)
        new_blocks = any(step.scheduled_cached_reqs.new_block_ids)
        if is_new or new_blocks or self._inputs.block_tables.has_sliding_window_groups:
            self._inputs.gather_block_tables(batch)
        for hook in self._hooks:
            hook.before_target(step, batch)
        self.graphs.replay_target(shape)
        for hook in self._hooks:
            hook.after_target()
        side_nodes = len(batch.req_ids) * (shape.drafts.nodes - shape.drafts.depth)
        self._counters.tokens(step.total_num_scheduled_tokens + side_nodes, shape.num_tokens)
        self._loaded, self._is_new_batch, self.in_progress = batch, is_new, (step, batch)

    def finish(self, grammar: GrammarOutput | None) -> AsyncModelRunnerOutput:
        """Replay verify, start the output's copy, then replay draft."""
        step, batch, output = self._begin_output()
        self._counters.step(self.graphs.role, CUDAGraphMode.FULL)
        if batch.shape.is_tree:
            self._counters.tree(batch.shape.drafts.nodes)
        if batch.level >= Sampling.FULL:
            self._buffers.load_grammar(grammar, batch.req_ids, batch.shape.verify_len)
        self.graphs.replay_verify(batch.shape, batch.level)
        # Copied on the compute stream, between verifying and drafting: the tokens do not wait
        # for the drafts, and the next round cannot overwrite them.
        packed = self._copies.start(len(batch.req_ids))
        return self._draft(
            step, batch, RoundOutput(output, batch, packed, self._buffers, self._stream)
        )

    def sampler_inputs(self) -> tuple[torch.Tensor, InputBatch] | None:
        """Hidden states and their batch, if vLLM's sampler must replace the verify graph."""
        assert self.in_progress is not None
        _, batch = self.in_progress
        return self._eager_sampling.sampler_inputs(batch) if batch.eager_sampler_reason else None

    def finish_with(self, sampled: SamplerOutput) -> AsyncModelRunnerOutput:
        """Like `finish`, with what vLLM's sampler made of `sampler_inputs`."""
        step, batch, output = self._begin_output()
        self._counters.step(self.graphs.role, CUDAGraphMode.PIECEWISE)
        self._counters.fallback(f"vLLM's sampler, for {batch.eager_sampler_reason}")
        return self._draft(step, batch, self._eager_sampling.commit(batch, sampled, output))

    def _begin_output(self) -> tuple[SchedulerOutput, RoundBatch, MeasuredOutput]:
        assert self.in_progress is not None
        (step, batch), self.in_progress = self.in_progress, None
        output = MeasuredOutput(req_ids=batch.req_ids)
        if self._reports_graph_stats:
            desc = ShapeDescriptor.of(batch.shape)
            output.cudagraph_stats = make_cudagraph_stats(desc, step.total_num_scheduled_tokens)
        return step, batch, output

    def _draft(
        self, step: SchedulerOutput, batch: RoundBatch, verified: RoundOutput | AsyncOutput
    ) -> AsyncModelRunnerOutput:
        for hook in self._hooks:
            hook.after_verify(step, batch, verified)
        if self.graphs.draft is not None:
            self.graphs.replay_draft(batch.draft_shape)
            if self._is_new_batch or batch.has_grammar:
                self._publish_drafts(batch)
        output: AsyncModelRunnerOutput = verified
        for hook in self._hooks:
            output = hook.after_draft(output)
        return output

    def _publish_drafts(self, batch: RoundBatch) -> None:
        """The scheduler asks how many drafts each request has, and for a grammar also which."""
        requests = self._inputs.real_rows(batch)
        drafts = self._inputs.req_states.draft_tokens
        if batch.has_grammar:
            drafts = drafts[requests.idx_mapping]
        self._draft_tokens_handler.set_draft_tokens(requests, drafts[:, : batch.next_depth])
