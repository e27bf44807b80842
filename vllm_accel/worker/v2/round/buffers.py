"""The round's tensors, at the fixed addresses that its graphs read and write."""

from dataclasses import replace

import numpy as np
import torch
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

PAD_SLOT = -1
# The columns of a row of `RoundBuffers.report`. The sampled tokens come last.
NUM_SAMPLED, NUM_REJECTED, NUM_DRAFTED, FIRST_TOKEN = range(4)


class RoundBuffers:
    """A batch is padded with whole requests that own no slot and no cache block.

    So a graph's query layout is a constant, and only `slots` tells who is in the batch.
    """

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        rows = runner.max_num_reqs
        tokens = rows * runner.decode_query_len

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=runner.device)

        # [rows] Set by the host when the batch changes.
        self.slots = zeros(rows, dtype=torch.int64).fill_(PAD_SLOT)
        # [max_num_reqs] vLLM rotates these between buffers, so a graph needs its own copy.
        self.temperature = zeros(rows, dtype=torch.float32)
        self.seeds = zeros(rows, dtype=torch.int64)
        self.top_k = zeros(rows).fill_(runner.vocab_size)
        self.top_p = zeros(rows, dtype=torch.float32).fill_(1)
        self.rope_deltas = zeros(rows)

        # Written by the inputs stage. vLLM's samplers cannot skip a row, so in these two a
        # pad row names slot 0, which they only read.
        self.sample_slots = zeros(rows, dtype=torch.int64)
        self.token_slots = zeros(tokens, dtype=torch.int64)
        self.token_offsets = zeros(tokens)  # within the request's query
        self.proposed = zeros(tokens)  # the input ids, with -1 for a missing draft

        # Written by the verify stage.
        self.num_sampled = zeros(rows)
        self.num_rejected = zeros(rows)
        self.report = zeros(rows, FIRST_TOKEN + runner.decode_query_len)

        # For a row that sampled nothing, the drafter loads the next prompt token of its slot.
        # Only pad rows do, at slot -1: this view has a valid token before its start.
        self.pad_tokens = zeros(8)[4:]

    def load_batch(self, slots: np.ndarray) -> None:
        """Seat the requests in `slots`, and pad every other row."""
        padded = np.full(len(self.slots), PAD_SLOT, dtype=np.int64)
        padded[: len(slots)] = slots
        async_tensor_h2d(padded, out=self.slots)
        states = self._runner.sampler.sampling_states
        self.temperature.copy_(states.temperature.gpu)
        self.seeds.copy_(states.seeds.gpu)
        self.top_k.copy_(states.top_k.gpu)
        self.top_p.copy_(states.top_p.gpu)
        if (rope := self._runner.model_state.rope_state) is not None:
            self.rope_deltas.copy_(rope.prefill_delta.gpu)

    def input_batch(self, shape: BatchExecutionDescriptor, seq_len_bound: int) -> InputBatch:
        """vLLM's description of any batch of `shape`. It overwrites the input buffers."""
        rows, query_len = shape.num_reqs, shape.uniform_token_count
        return replace(
            InputBatch.make_dummy(rows, shape.num_tokens, self._runner.input_buffers),
            idx_mapping=self.slots[:rows],
            num_draft_tokens=rows * (query_len - 1),
            num_draft_tokens_per_req=np.full(rows, query_len - 1, dtype=np.int32),
            seq_lens_cpu_upper_bound=torch.full(
                (rows,), seq_len_bound, dtype=torch.int32, device="cpu"
            ),
        )
