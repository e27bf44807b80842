"""A round's result, on its way to the scheduler."""

from collections.abc import Callable

import numpy as np
import torch
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    KVConnectorOutput,
    LogprobsLists,
    ModelRunnerOutput,
)
from vllm.v1.worker.gpu.async_utils import async_copy_to_np

from vllm_accel.scheduling.messages import TreeOutput
from vllm_accel.worker.v2.round.batch import RoundBatch
from vllm_accel.worker.v2.round.buffers import FIRST_TOKEN, NUM_DRAFTED, NUM_SAMPLED, RoundBuffers


class RoundOutput(AsyncModelRunnerOutput):
    def __init__(
        self,
        output: ModelRunnerOutput,
        batch: RoundBatch,
        buffers: RoundBuffers,
        stream: torch.Stream,
        chain_accepted: torch.Tensor | None,
        take_kv_transfer_results: Callable[[ModelRunnerOutput], None] | None,
    ) -> None:
        self.model_runner_output, self._batch = output, batch
        self._take_kv_transfer_results = take_kv_transfer_results
        # Copied on the compute stream, between verifying and drafting: the tokens do not wait
        # for the drafts, and the next round cannot overwrite them.
        num_reqs = len(batch.req_ids)
        self.packed_output = async_copy_to_np(buffers.packed_output[:num_reqs])
        self._chain_accepted = np.zeros(0, np.int32)
        if chain_accepted is not None:
            self._chain_accepted = async_copy_to_np(chain_accepted[:num_reqs])
        self._logprobs: list[np.ndarray] = []
        if batch.num_logprobs is not None:
            tokens = num_reqs * batch.shape.chain.verify_len
            tensors = (buffers.logprob_token_ids, buffers.logprobs, buffers.token_ranks)
            self._logprobs = [async_copy_to_np(tensor[:tokens]) for tensor in tensors]
        self.copy_event = torch.Event(blocking=True)
        self.copy_event.record(stream)

    def get_output(self) -> ModelRunnerOutput:
        output = self.model_runner_output
        try:
            self.copy_event.synchronize()
        finally:
            if self._take_kv_transfer_results is not None:
                self._take_kv_transfer_results(output)
        rows = self.packed_output.tolist()
        output.sampled_token_ids = [
            row[FIRST_TOKEN : FIRST_TOKEN + row[NUM_SAMPLED]] for row in rows
        ]
        output.num_drafted_tokens_per_req = [row[NUM_DRAFTED] for row in rows]
        output.num_verified_tokens_per_req = output.num_drafted_tokens_per_req
        if isinstance(output, TreeOutput):
            output.chain_accepted = self._chain_accepted.tolist()
        if self._batch.num_logprobs is not None:
            token_ids, logprobs, ranks = self._logprobs
            columns = 1 + self._batch.num_logprobs
            starts = list(range(0, len(ranks) + 1, self._batch.shape.chain.verify_len))
            output.logprobs = LogprobsLists(
                token_ids[:, :columns], logprobs[:, :columns], ranks, starts
            )
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.model_runner_output.kv_connector_output
