"""A round's result, on its way to the scheduler."""

import torch
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np

from vllm_accel.worker.v2.round.buffers import FIRST_TOKEN, NUM_DRAFTED, NUM_SAMPLED


class RoundOutput(AsyncModelRunnerOutput):
    def __init__(
        self,
        req_ids: list[str],
        report: torch.Tensor,
        stream: torch.Stream,
        stats: CUDAGraphStat | None,
    ) -> None:
        self.model_runner_output = ModelRunnerOutput(req_ids=req_ids, cudagraph_stats=stats)
        # Copied on the compute stream, between verifying and drafting: the tokens do not wait
        # for the drafts, and the next round cannot overwrite them.
        self.report = async_copy_to_np(report)
        self.copy_event = torch.Event(blocking=True)
        self.copy_event.record(stream)

    def get_output(self) -> ModelRunnerOutput:
        self.copy_event.synchronize()
        rows, output = self.report.tolist(), self.model_runner_output
        output.sampled_token_ids = [
            row[FIRST_TOKEN : FIRST_TOKEN + row[NUM_SAMPLED]] for row in rows
        ]
        output.num_drafted_tokens_per_req = [row[NUM_DRAFTED] for row in rows]
        output.num_verified_tokens_per_req = output.num_drafted_tokens_per_req
        return output

    def get_kv_connector_output(self) -> None:
        return None
