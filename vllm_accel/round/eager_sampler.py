"""Runs vLLM's own sampler between a round's graphs, for what the verify graphs do not cover."""

from dataclasses import replace

import numpy as np
import torch
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from vllm_accel.round.batch import RoundBatch
from vllm_accel.round.buffers import RoundBuffers
from vllm_accel.round.parts import RunnerParts
from vllm_accel.round.stages import Stages


def real_rows(batch: RoundBatch, padded: InputBatch) -> InputBatch:
    """vLLM's description of the batch without its pad rows. Token tensors stay padded."""
    num_reqs = len(batch.req_ids)
    return replace(
        padded,
        req_ids=batch.req_ids,
        num_reqs=num_reqs,
        num_tokens=num_reqs * batch.shape.verify_len,
        idx_mapping=padded.idx_mapping[:num_reqs],
        idx_mapping_np=batch.idx_mapping,
        has_structured_output_reqs=batch.has_grammar,
    )


def sample_eagerly(
    parts: RunnerParts,
    buffers: RoundBuffers,
    stages: Stages,
    batch: RoundBatch,
    grammar: GrammarOutput | None,
) -> SamplerOutput:
    """Take the place of the verify stage."""
    shape, num_reqs = batch.shape, len(batch.req_ids)
    padded, num_tokens = stages.input_batch(shape), num_reqs * shape.verify_len
    num_computed = parts.req_states.num_computed_tokens_np[batch.idx_mapping]
    input_batch = replace(
        real_rows(batch, padded),
        input_ids=buffers.draft_sampled,
        expanded_idx_mapping=buffers.expanded_idx_mapping[:num_tokens],
        expanded_local_pos=buffers.expanded_local_pos[:num_tokens],
        num_draft_tokens=num_reqs * shape.num_drafts,
        logits_indices=torch.arange(num_tokens, device=parts.device),
        cu_num_logits=padded.query_start_loc[: num_reqs + 1],
        cu_num_logits_np=padded.query_start_loc_np[: num_reqs + 1],
        seq_lens_cpu_upper_bound=torch.from_numpy(num_computed + np.int32(shape.verify_len)),
    )
    hidden_states, _ = parts.target.outputs(shape.num_tokens)
    output, num_sampled, _ = parts.runner.sample(hidden_states, input_batch, grammar)

    tokens = output.sampled_token_ids[:, : shape.verify_len]
    sampled = tokens.new_zeros(shape.rows, shape.verify_len)
    counts = num_sampled.new_zeros(shape.rows)
    sampled[:num_reqs], counts[:num_reqs] = tokens, num_sampled
    stages.commit(shape, sampled, counts)
    return output
