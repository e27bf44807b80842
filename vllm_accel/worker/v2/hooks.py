"""The round's hooks for LoRA, a KV connector, and lengths on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.kv_connector import KVConnector
from vllm.v1.worker.gpu.lora_utils import get_num_active_loras_for_dispatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.round.batch import OffFastPath, RoundBatch
from vllm_accel.round.hooks import RoundHook
from vllm_accel.round.host_lengths import HostLengths
from vllm_accel.round.inputs import InputStage
from vllm_accel.round.output import RoundOutput
from vllm_accel.round.shape import RoundShape


def _query_lens(rows: int, query_len: int) -> np.ndarray:
    return np.full(rows, query_len, dtype=np.int32)


class LoraHook(RoundHook):
    """Gives every token, and every row of logits, its request's adapter."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner

    def before_dummy_round(self, shape: RoundShape) -> None:
        runner, lens = self._runner, _query_lens(shape.rows, shape.verify_len)
        with runner.maybe_select_dummy_loras(
            runner.lora_config, lens, num_sampled_tokens=lens, num_active_loras=shape.num_loras
        ):
            pass  # The selection outlasts the context.

    def count_loras(self, req_ids: list[str]) -> int:
        runner = self._runner
        return get_num_active_loras_for_dispatch(
            runner.lora_config, runner.lora_state, req_ids, dummy_run=False
        )

    def on_batch_loaded(self, batch: RoundBatch) -> None:
        runner, lens = self._runner, _query_lens(len(batch.req_ids), batch.shape.verify_len)
        mapping = runner.lora_state.make_lora_inputs(batch.req_ids, batch.idx_mapping, lens, lens)
        runner._set_active_loras(*mapping)


class HostLengthsHook(RoundHook):
    def __init__(self, lengths: HostLengths) -> None:
        self._lengths = lengths

    def before_dummy_round(self, shape: RoundShape) -> None:
        self._lengths.begin_dummy_step(_query_lens(shape.rows, shape.verify_len))

    def before_target(self, step: SchedulerOutput, batch: RoundBatch) -> None:
        query_lens = _query_lens(len(batch.req_ids), batch.shape.chain.verify_len)
        self._lengths.begin_step(batch.idx_mapping, query_lens)

    def after_verify(
        self, step: SchedulerOutput, batch: RoundBatch, output: RoundOutput | AsyncOutput
    ) -> None:
        # When vLLM's sampler runs, the runner's `sample` reports the rejections.
        if isinstance(output, RoundOutput) and batch.shape.drafts.nodes:
            self._lengths.expect_rejections(output.num_rejected, output.copy_event.synchronize)


class ConnectorHook(RoundHook):
    """Makes the calls that vLLM's step makes, in its order."""

    def __init__(
        self, connector: KVConnector, inputs: InputStage, stream: torch.Stream, drafts: bool
    ) -> None:
        self._connector = connector
        self._inputs = inputs
        self._stream = stream
        self._drafts = drafts
        self._take_transfer_results: Callable[[ModelRunnerOutput], None] | None = None
        self._output: ModelRunnerOutput

    def admit(self, step: SchedulerOutput, batch: RoundBatch) -> RoundBatch:
        if step.has_sync_kv_loads:
            raise OffFastPath("a KV connector loads blocks")
        return batch

    def before_bookkeeping(self, step: SchedulerOutput) -> None:
        # The bookkeeping zeroes and copies blocks that a pending save may still have to read.
        self._connector.handle_preemptions(step)

    def before_target(self, step: SchedulerOutput, batch: RoundBatch) -> None:
        self._connector.pre_forward(step, self._inputs.real_rows(batch))

    def after_target(self) -> None:
        self._connector.finish_forward()

    def after_verify(
        self, step: SchedulerOutput, batch: RoundBatch, output: RoundOutput | AsyncOutput
    ) -> None:
        self._output = output.model_runner_output
        self._take_transfer_results = self._connector.transfer_results_taker()
        # A connector may save the drafter's layers too, so its step ends after theirs.
        self._output.kv_connector_output = self._connector.post_forward(
            step.finished_req_ids, defer_finalize=self._drafts
        )

    def after_draft(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        drafted = None
        if self._drafts:
            self._connector.finalize_step()
            # It uses a step's blocks as soon as the scheduler has the step's output.
            if self._connector.requires_step_completion:
                drafted = torch.Event(blocking=True)
                drafted.record(self._stream)
        output = _WithTransfers(output, self._output, drafted, self._take_transfer_results)
        return cast(AsyncModelRunnerOutput, self._connector.add_kv_checksums(output))


@dataclass
class _WithTransfers(AsyncModelRunnerOutput):
    """Waits for the drafter if it must, and adds the transfers that have finished meanwhile."""

    tokens: AsyncModelRunnerOutput
    output: ModelRunnerOutput  # the one that `tokens` fills in
    drafted: torch.Event | None
    take_transfer_results: Callable[[ModelRunnerOutput], None] | None

    def get_output(self) -> ModelRunnerOutput:
        try:
            output = self.tokens.get_output()
            if self.drafted is not None:
                self.drafted.synchronize()
            return output
        finally:
            # After a failure too, since vLLM then reports the connector's output alone.
            if self.take_transfer_results is not None:
                self.take_transfer_results(self.output)

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.output.kv_connector_output
