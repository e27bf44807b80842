"""A round's result, on its way to the scheduler."""

import time
from itertools import cycle

import numpy as np
import torch
from vllm.utils.torch_utils import PIN_MEMORY
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu.async_utils import async_copy_to_np

from vllm_accel.round.batch import RoundBatch
from vllm_accel.round.buffers import (
    CHAIN_ACCEPTED,
    FIRST_TOKEN,
    NUM_DRAFTED,
    NUM_REJECTED,
    NUM_SAMPLED,
    RoundBuffers,
)
from vllm_accel.scheduling.messages import MeasuredOutput


class HostCopies:
    """A ring of pinned buffers. Allocating one for each round costs more than a replay."""

    def __init__(self, source: torch.Tensor, steps_in_flight: int) -> None:
        self._source = source
        # One more, because `HostLengths` reads a step's copy as late as in the next step.
        size = (steps_in_flight + 1, *source.shape)
        buffers = torch.zeros(size, dtype=source.dtype, device="cpu", pin_memory=PIN_MEMORY)
        self._buffers = cycle([(buffer, buffer.numpy()) for buffer in buffers])

    def start(self, rows: int) -> np.ndarray:
        """The source's first rows, once the current stream has come this far."""
        buffer, values = next(self._buffers)
        buffer.copy_(self._source, non_blocking=True)
        return values[:rows]


class RoundOutput(AsyncModelRunnerOutput):
    def __init__(
        self,
        output: MeasuredOutput,
        batch: RoundBatch,
        packed_output: np.ndarray,
        buffers: RoundBuffers,
        stream: torch.Stream,
    ) -> None:
        self.model_runner_output, self._batch = output, batch
        self._packed_output = packed_output
        self._logprobs: list[np.ndarray] = []
        if batch.num_logprobs is not None:
            tokens = len(batch.req_ids) * batch.shape.chain.verify_len
            tensors = (buffers.logprob_token_ids, buffers.logprobs, buffers.token_ranks)
            self._logprobs = [async_copy_to_np(tensor[:tokens]) for tensor in tensors]
        self.copy_event = torch.Event(blocking=True)
        self.copy_event.record(stream)

    @property
    def num_rejected(self) -> np.ndarray:
        """[num_reqs], valid once `copy_event` has passed."""
        return self._packed_output[:, NUM_REJECTED]

    def get_output(self) -> ModelRunnerOutput:
        output = self.model_runner_output
        output.measurements.waited = self._wait_for_tokens()
        output.measurements.rows = self._batch.shape.rows
        rows = self._packed_output.tolist()
        output.sampled_token_ids = [
            row[FIRST_TOKEN : FIRST_TOKEN + row[NUM_SAMPLED]] for row in rows
        ]
        output.num_drafted_tokens_per_req = [row[NUM_DRAFTED] for row in rows]
        output.num_verified_tokens_per_req = output.num_drafted_tokens_per_req
        if self._batch.shape.is_tree:
            output.measurements.tree = self._batch.shape.drafts
            output.measurements.chain_accepted = [row[CHAIN_ACCEPTED] for row in rows]
        if self._batch.num_logprobs is not None:
            token_ids, logprobs, ranks = self._logprobs
            columns = 1 + self._batch.num_logprobs
            starts = list(range(0, len(ranks) + 1, self._batch.shape.chain.verify_len))
            output.logprobs = LogprobsLists(
                token_ids[:, :columns], logprobs[:, :columns], ranks, starts
            )
        return output

    def _wait_for_tokens(self) -> float:
        """Returns the seconds that this took, from which the depth policy finds the host's time."""
        ready, start = self.copy_event.query(), time.perf_counter()
        self.copy_event.synchronize()
        return 0.0 if ready else time.perf_counter() - start

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.model_runner_output.kv_connector_output
