"""Captures the stages of a round, and replays them for the steps that fit.

A round is: inputs, the target's own graph, verify, draft. Stages are separate graphs, so their
variants add up and do not multiply, the tokens can leave before the drafts are done, and vLLM's
sampler can take the place of the verify graph.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
from vllm.config import CUDAGraphMode
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.cudagraph_utils import make_cudagraph_stats

from vllm_accel.compat import worker as worker_compat
from vllm_accel.observability.coverage import CaptureCost, Coverage, measure_capture
from vllm_accel.round.batch import BatchPlanner, RoundBatch, changes_requests
from vllm_accel.round.buffers import NUM_DRAFTED, NUM_REJECTED, RoundBuffers
from vllm_accel.round.capture import StageDescriptor, StageGraphManager
from vllm_accel.round.eager_sampler import real_rows, sample_eagerly
from vllm_accel.round.output import HostCopies, RoundOutput
from vllm_accel.round.parts import RunnerParts
from vllm_accel.round.sampling import Sampling
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.stages import Stages, Work
from vllm_accel.round.timing import time_rounds
from vllm_accel.scheduling.costs import CostTable
from vllm_accel.scheduling.messages import MeasuredOutput


class RoundGraph:
    role = "round"

    def __init__(self, parts: RunnerParts) -> None:
        self._parts = parts
        self._buffers = RoundBuffers(parts)
        self._copies = HostCopies(self._buffers.packed_output, parts.config.max_concurrent_batches)
        self._stages = Stages(parts, self._buffers)
        self._planner = BatchPlanner(parts, self._stages.verifier)
        self._inputs: StageGraphManager | None = None
        self._verify: dict[Sampling, StageGraphManager] = {}
        self._draft: StageGraphManager | None = None
        self._batch: RoundBatch | None = None  # the one in the buffers
        self._step: SchedulerOutput | None = None  # set between the two halves of a round
        self._changed = False  # whether that step loaded another batch
        self.capture_cost = CaptureCost()

    @property
    def in_progress(self) -> bool:
        return self._step is not None

    @property
    def eager_sampler_reason(self) -> str | None:
        return self._planner.eager_sampler_reason

    def capture(self) -> int:
        """Capture every stage on a batch of pad rows. Returns the bytes that this took."""
        parts, stages, shapes = self._parts, self._stages, self._parts.target.shapes()
        # Only the target and its LM head have adapters.
        plain = [shape for shape in shapes if not shape.num_loras]
        with (
            measure_capture() as self.capture_cost,
            freeze_gc_for_cudagraph_capture(),
            worker_compat.capturable_gdn_metadata(),
        ):
            # Where attention metadata is made of host values, each round builds it anew.
            # But a hybrid's takes some thirty kernels for each group of recurrent layers.
            if not parts.host_lengths or parts.config.model_config.is_hybrid:
                self._inputs = self._capture("inputs", plain, stages.inputs)
            for level in stages.verifier.levels():
                self._verify[level] = self._capture(
                    f"verify ({level.name.lower()})", shapes, partial(stages.verify, level=level)
                )
            if parts.drafter is not None:
                self._draft = self._capture("draft", plain, stages.draft)
        return self.capture_cost.num_bytes

    def _capture(
        self, name: str, shapes: Iterable[RoundShape], stage: Callable[[RoundShape], Work]
    ) -> StageGraphManager:
        return StageGraphManager(name, self._parts, shapes).capture_stage(stage)

    def measure_costs(self) -> CostTable:
        """Time every shape. Call it before any request is loaded, so that all rows are pads."""
        verify = self._verify[min(self._verify)]

        def run_round(shape: RoundShape) -> None:
            self._forward(shape)
            verify.replay(shape)
            if self._draft is not None:
                self._draft.replay(shape)

        def prepare_round(shape: RoundShape) -> Callable[[], None]:
            self._parts.runner.prepare_dummy_attn(self._stages.input_batch(shape.chain))
            return partial(run_round, shape)

        shapes = [shape for shape in self._parts.target.shapes() if not shape.num_loras]
        return time_rounds(shapes, prepare_round)

    def coverage(self) -> Coverage:
        stages = [stage for stage in (*self._verify.values(), self._inputs, self._draft) if stage]
        return replace(stages[0].coverage(), count=sum(len(stage.graphs) for stage in stages))

    def plan(self, step: SchedulerOutput) -> RoundBatch | str:
        """The batch with which `run_target` can take `step`, or the reason that it cannot."""
        return self._planner.plan(step, self._batch)

    def only_repeats(self, step: SchedulerOutput, batch: RoundBatch) -> bool:
        """Whether vLLM's bookkeeping for `step` would change nothing that the round reads."""
        return batch is self._batch and not (
            batch.has_grammar or batch.eager_sampler_reason or changes_requests(step)
        )

    def release_batch(self) -> None:
        """Another path is about to use vLLM's input buffers."""
        self._batch = None

    def run_target(self, step: SchedulerOutput, batch: RoundBatch) -> None:
        """Replay inputs and the target."""
        parts, shape, num_reqs = self._parts, batch.shape, len(batch.req_ids)
        tables, changed = parts.block_tables, batch is not self._batch
        if changed:
            self._buffers.load_batch(batch.idx_mapping, batch.num_drafts)
            parts.runner.activate_loras(batch.req_ids, batch.idx_mapping, shape.verify_len)
        new_blocks = any(step.scheduled_cached_reqs.new_block_ids)
        if changed or new_blocks or tables.has_sliding_window_groups:
            tables.gather_block_tables(
                self._buffers.idx_mapping[:num_reqs],
                shape.rows,
                num_computed_tokens=parts.req_states.num_computed_tokens.gpu,
            )
        if parts.host_lengths:
            query_lens = np.full(num_reqs, shape.chain.verify_len, dtype=np.int32)
            parts.lengths.begin_step(batch.idx_mapping, query_lens)
        if parts.config.kv_transfer_config is not None:
            parts.kv_connector.pre_forward(step, real_rows(batch, self._stages.input_batch(shape)))
        self._forward(shape)
        parts.kv_connector.finish_forward()
        side_nodes = num_reqs * (shape.num_drafts - shape.draft_depth)
        parts.counters.tokens(step.total_num_scheduled_tokens + side_nodes, shape.num_tokens)
        self._batch, self._step, self._changed = batch, step, changed

    def _forward(self, shape: RoundShape) -> None:
        if self._inputs is not None:
            self._inputs.replay(shape.without_loras)
        else:
            self._stages.prepare_inputs(shape)
        self._parts.target.replay(shape)

    def verify_and_draft(self, grammar: GrammarOutput | None) -> AsyncModelRunnerOutput:
        """Replay verify, start the output copy, then replay draft."""
        parts, batch, step = self._parts, self._batch, self._step
        assert batch is not None and step is not None
        self._step = None
        output = MeasuredOutput(req_ids=batch.req_ids)
        if batch.shape.is_tree:
            parts.counters.tree(batch.shape.num_drafts)
        if parts.config.observability_config.cudagraph_metrics:
            desc, num_tokens = StageDescriptor.of(batch.shape), step.total_num_scheduled_tokens
            output.cudagraph_stats = make_cudagraph_stats(desc, num_tokens)
        verify = self._verify_eagerly if batch.eager_sampler_reason else self._replay_verify
        async_output = verify(output, batch, grammar)

        # A connector may save the drafter's layers too, so its step ends after theirs.
        output.kv_connector_output = parts.kv_connector.post_forward(
            step.finished_req_ids, defer_finalize=self._draft is not None
        )
        if self._draft is not None:
            self._draft.replay(batch.draft_shape)
            if self._changed or batch.has_grammar:
                self._publish_drafts(batch)
            parts.kv_connector.finalize_step()
        return async_output

    def _replay_verify(
        self, output: MeasuredOutput, batch: RoundBatch, grammar: GrammarOutput | None
    ) -> AsyncModelRunnerOutput:
        parts = self._parts
        parts.counters.step(self.role, CUDAGraphMode.FULL)
        if batch.level >= Sampling.FULL:
            self._buffers.load_grammar(grammar, batch.req_ids, batch.shape.verify_len)
        self._verify[batch.level].replay(batch.shape)
        taker = parts.kv_connector.transfer_results_taker()
        # Copied on the compute stream, between verifying and drafting: the tokens do not wait
        # for the drafts, and the next round cannot overwrite them.
        packed = self._copies.start(len(batch.req_ids))
        copy = RoundOutput(output, batch, packed, self._buffers, parts.main_stream, taker)
        if parts.host_lengths and batch.shape.num_drafts:
            parts.lengths.expect_rejections(packed[:, NUM_REJECTED], copy.copy_event.synchronize)
        return copy

    def _verify_eagerly(
        self, output: MeasuredOutput, batch: RoundBatch, grammar: GrammarOutput | None
    ) -> AsyncModelRunnerOutput:
        parts = self._parts
        parts.counters.step(self.role, CUDAGraphMode.PIECEWISE)
        parts.counters.fallback(f"vLLM's sampler, for {batch.eager_sampler_reason}")
        sampled = sample_eagerly(parts, self._buffers, self._stages, batch, grammar)
        num_drafted = self._buffers.packed_output[: len(batch.req_ids), NUM_DRAFTED].clone()
        copy: AsyncModelRunnerOutput = AsyncOutput(
            *(output, sampled, sampled.num_sampled, parts.main_stream, parts.output_copy_stream),
            check_ep_fault=False,
            pending_aux_output=None,
            num_drafted_tokens_per_req=num_drafted,
            num_verified_tokens_per_req=num_drafted,
            take_kv_transfer_results=parts.kv_connector.transfer_results_taker(),
        )
        return copy

    def _publish_drafts(self, batch: RoundBatch) -> None:
        """The scheduler asks how many drafts each request has, and for a grammar also which."""
        requests = real_rows(batch, self._stages.input_batch(batch.shape))
        drafts = self._parts.req_states.draft_tokens
        if batch.has_grammar:
            drafts = drafts[requests.idx_mapping]
        self._parts.draft_tokens_handler.set_draft_tokens(requests, drafts[:, : batch.next_depth])
