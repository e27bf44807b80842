"""Captures the stages of a round, and replays them for the steps that fit.

A round is: inputs, the target manager's own graph, verify, draft. Stages are separate graphs
so that their variants add up and do not multiply, the target is captured once, and the
tokens can leave before the drafts are done. Nothing on the host lies between them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from vllm.config import CUDAGraphMode
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, make_cudagraph_stats
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.compat import worker as worker_compat
from vllm_accel.compilation.manager import GraphContext, RoleGraphManager
from vllm_accel.observability.coverage import CaptureCost, Coverage, measure_capture
from vllm_accel.scheduling.costs import CostTable
from vllm_accel.worker.v2.host_lengths import HostLengths
from vllm_accel.worker.v2.round.buffers import NUM_REJECTED, RoundBuffers
from vllm_accel.worker.v2.round.output import RoundOutput
from vllm_accel.worker.v2.round.stages import Stages, Work
from vllm_accel.worker.v2.round.support import sampling_obstacle
from vllm_accel.worker.v2.round.timing import time_rounds
from vllm_accel.worker.v2.round.verify import Sampling


class StageGraphManager(RoleGraphManager):
    """One stage, captured for each of the target's decode shapes."""

    def __init__(self, name: str, target: RoleGraphManager) -> None:
        self.role, self.context, self._shapes = name, target.context, target.decode_shapes()
        super().__init__(target.vllm_config, target.device, RoundGraph.mode, target.decode_max_reqs)

    def _init_candidates(self) -> None:
        self._capture_descs = {CUDAGraphMode.FULL: self._shapes}


@dataclass
class _Batch:
    """The requests in the round's buffers. It lasts until one joins or leaves."""

    req_ids: list[str]
    slots: np.ndarray
    query_lens: np.ndarray
    shape: BatchExecutionDescriptor
    sampling: Sampling
    loaded: bool = False

    @property
    def query_len(self) -> int:
        return int(self.shape.uniform_token_count)


class RoundGraph:
    role = "round"
    mode = CUDAGraphMode.FULL

    def __init__(self, runner: GPUModelRunner, context: GraphContext, lengths: HostLengths) -> None:
        self._runner = runner
        self._target: RoleGraphManager = runner.cudagraph_manager
        self._lengths = lengths
        self._host_lengths = context.backend.capabilities.host_lengths
        self._buffers = RoundBuffers(runner)
        self._stages = Stages(runner, self._buffers)
        self._input_batches: dict[BatchExecutionDescriptor, InputBatch] = {}
        self._inputs: StageGraphManager | None = None
        self._verify: dict[Sampling, StageGraphManager] = {}
        self._draft: StageGraphManager | None = None
        self._batch: _Batch | None = None
        self.in_progress = False
        self.capture_cost = CaptureCost()

    def capture(self) -> int:
        """Capture every stage on a batch of pad rows. Returns the bytes that this took."""
        with (
            measure_capture() as self.capture_cost,
            freeze_gc_for_cudagraph_capture(),
            worker_compat.capturable_gdn_metadata(),
        ):
            # Where attention metadata is made of host values, each round builds it anew.
            # But a hybrid's takes some thirty kernels for each group of recurrent layers.
            if not self._host_lengths or self._runner.model_config.is_hybrid:
                self._inputs = self._capture_stage("round inputs", self._stages.inputs)
            for sampling in Sampling:
                self._verify[sampling] = self._capture_stage(
                    f"round verify ({sampling.name.lower()})",
                    partial(self._stages.verify, sampling=sampling),
                )
            if self._runner.speculator is not None:
                self._draft = self._capture_stage("round draft", self._stages.draft)
        return self.capture_cost.num_bytes

    def _capture_stage(self, name: str, stage: Callable[[InputBatch], Work]) -> StageGraphManager:
        def create_forward_fn(shape: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], object]:
            # Kernels that size their work by the host's bound must be ready for any length.
            bound = shape.uniform_token_count if self._host_lengths else self._runner.max_model_len
            batch = self._input_batches[shape] = self._buffers.input_batch(shape, bound)
            self._runner.prepare_dummy_attn(batch)
            work = stage(batch)
            return lambda _mode: work()

        manager = StageGraphManager(name, self._target)
        manager.capture_unmeasured(create_forward_fn)
        return manager

    def measure_costs(self) -> CostTable:
        """Time every shape. Call it before any request is seated, so that all rows are pads."""

        def run_round(shape: BatchExecutionDescriptor) -> None:
            self._forward(shape)
            self._verify[Sampling.RAW].run_fullgraph(shape)
            if self._draft is not None:
                self._draft.run_fullgraph(shape)

        def prepare_round(shape: BatchExecutionDescriptor) -> Callable[[], None]:
            self._runner.prepare_dummy_attn(self._input_batches[shape])
            return partial(run_round, shape)

        return time_rounds(self._input_batches, prepare_round)

    def coverage(self) -> Coverage:
        stages = [stage for stage in (self._inputs, *self._verify.values(), self._draft) if stage]
        return replace(stages[0].coverage(), count=sum(len(stage.graphs) for stage in stages))

    def admit(self, step: SchedulerOutput) -> str | None:
        """Take `step` as the next round, or give the reason not to."""
        if step.scheduled_new_reqs:
            return "prefill"
        if step.has_structured_output_requests:
            return "structured output"
        requests, query_len = step.scheduled_cached_reqs, step.num_spec_tokens_to_schedule + 1
        uniform = set(step.num_scheduled_tokens.values()) == {query_len}
        batch = self._batch
        if uniform and batch and (batch.req_ids, batch.query_len) == (requests.req_ids, query_len):
            return None

        states, sampler, rows = self._runner.req_states, self._runner.sampler, requests.num_reqs
        slots = np.fromiter(map(states.req_id_to_index.get, requests.req_ids), np.intp, rows)
        if (requests.num_computed_tokens < states.prefill_len.np[slots]).any():
            return "prefill"
        if not uniform:
            return "uneven or changing draft counts"
        if obstacle := sampling_obstacle(sampler, slots):
            return obstacle
        shape = self._target.dispatch(rows, rows * query_len, query_len, 0, query_len)
        if shape not in self._input_batches:
            return "batch beyond the capture plan"
        query_lens = np.full(rows, query_len, dtype=np.int32)
        self._batch = _Batch(
            list(requests.req_ids), slots, query_lens, shape, Sampling.of(sampler, slots)
        )
        return None

    def release_batch(self) -> None:
        """Another path is about to use the shared buffers."""
        self._batch = None

    def run_target(self, step: SchedulerOutput) -> None:
        """The first half of the round that `admit` took."""
        runner, batch = self._runner, self._batch
        assert batch is not None
        tables = runner.block_tables
        stale_tables = tables.has_sliding_window_groups or any(
            step.scheduled_cached_reqs.new_block_ids
        )
        if not batch.loaded:
            self._load(batch)
            stale_tables = True
        if stale_tables:
            tables.gather_block_tables(
                self._buffers.slots[: len(batch.slots)],
                batch.shape.num_reqs,
                num_computed_tokens=runner.req_states.num_computed_tokens.gpu,
            )
        if self._host_lengths:
            self._lengths.begin_step(batch.slots, batch.query_lens)
        self._forward(batch.shape)
        runner.counters.tokens(step.total_num_scheduled_tokens, batch.shape.num_tokens)
        self.in_progress = True

    def _forward(self, shape: BatchExecutionDescriptor) -> None:
        if self._inputs is not None:
            self._inputs.run_fullgraph(shape)
        else:
            self._stages.inputs(self._input_batches[shape])()
        self._target.run_fullgraph(shape)

    def _load(self, batch: _Batch) -> None:
        self._buffers.load_batch(batch.slots)
        if self._draft is not None:
            # Without asynchronous scheduling, the scheduler asks how many drafts each has.
            self._runner.draft_tokens_handler.set_draft_tokens(
                replace(self._input_batches[batch.shape], req_ids=batch.req_ids),
                self._runner.req_states.draft_tokens[:, : batch.query_len - 1],
            )
        batch.loaded = True

    def verify_and_draft(self) -> RoundOutput:
        """The second half."""
        runner, batch = self._runner, self._batch
        assert batch is not None
        self.in_progress = False
        rows, query_len = len(batch.slots), batch.query_len
        stats = None
        if runner.observability_config.cudagraph_metrics:
            stats = make_cudagraph_stats(batch.shape, rows * query_len)

        self._verify[batch.sampling].run_fullgraph(batch.shape)
        output = RoundOutput(batch.req_ids, self._buffers.report[:rows], runner.main_stream, stats)
        if self._host_lengths and query_len > 1:
            self._lengths.expect_verdict(
                output.report[:, NUM_REJECTED], output.copy_event.synchronize
            )
        if self._draft is not None:
            self._draft.run_fullgraph(batch.shape)
        return output
