"""Lets vLLM's own sampler run between a round's graphs, for what the verify graphs do not cover."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_accel.round.batch import RoundBatch
from vllm_accel.round.buffers import NUM_DRAFTED, RoundBuffers
from vllm_accel.round.inputs import InputStage
from vllm_accel.round.stages import VerifyStage
from vllm_accel.round.target_pass import TargetPass


@dataclass(kw_only=True)
class EagerSampling:
    target: TargetPass
    inputs: InputStage
    verify: VerifyStage
    buffers: RoundBuffers
    main_stream: torch.Stream
    copy_stream: torch.Stream

    def sampler_inputs(self, batch: RoundBatch) -> tuple[torch.Tensor, InputBatch]:
        shape, num_reqs = batch.shape, len(batch.req_ids)
        real, num_tokens = self.inputs.real_rows(batch), num_reqs * shape.verify_len
        num_computed = self.inputs.req_states.num_computed_tokens_np[batch.idx_mapping]
        hidden_states, _ = self.target.outputs(shape.num_tokens)
        return hidden_states, replace(
            real,
            input_ids=self.buffers.draft_sampled,
            expanded_idx_mapping=self.buffers.expanded_idx_mapping[:num_tokens],
            expanded_local_pos=self.buffers.expanded_local_pos[:num_tokens],
            num_draft_tokens=num_reqs * shape.drafts.nodes,
            logits_indices=torch.arange(num_tokens, device=hidden_states.device),
            cu_num_logits=real.query_start_loc[: num_reqs + 1],
            cu_num_logits_np=real.query_start_loc_np[: num_reqs + 1],
            seq_lens_cpu_upper_bound=torch.from_numpy(num_computed + np.int32(shape.verify_len)),
        )

    def commit(
        self, batch: RoundBatch, sampled: SamplerOutput, output: ModelRunnerOutput
    ) -> AsyncOutput:
        """Add the sampled tokens to their requests, and start to copy them into `output`."""
        shape, num_reqs = batch.shape, len(batch.req_ids)
        assert sampled.num_sampled is not None
        tokens = sampled.sampled_token_ids.new_zeros(shape.rows, shape.verify_len)
        tokens[:num_reqs] = sampled.sampled_token_ids[:, : shape.verify_len]
        counts = sampled.num_sampled.new_zeros(shape.rows)
        counts[:num_reqs] = sampled.num_sampled
        self.verify.commit(shape, tokens, counts)
        num_drafted = self.buffers.packed_output[:num_reqs, NUM_DRAFTED].clone()
        return AsyncOutput(
            model_runner_output=output,
            sampler_output=sampled,
            num_sampled_tokens=sampled.num_sampled,
            main_stream=self.main_stream,
            copy_stream=self.copy_stream,
            check_ep_fault=False,
            pending_aux_output=None,
            num_drafted_tokens_per_req=num_drafted,
            num_verified_tokens_per_req=num_drafted,
        )
