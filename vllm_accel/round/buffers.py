"""The round's tensors, at the fixed addresses that its graphs read and write."""

from dataclasses import replace

import numpy as np
import torch
from vllm.utils.math_utils import cdiv, round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.round.settings import SamplingSettings
from vllm_accel.round.shape import RoundShape

PAD_INDEX = -1
# The columns of a row of `RoundBuffers.packed_output`. The sampled tokens come last.
NUM_SAMPLED, NUM_REJECTED, NUM_DRAFTED, CHAIN_ACCEPTED, FIRST_TOKEN = range(5)
# The most that the OpenAI API lets a request ask for, and vLLM's default limit.
MAX_LOGPROBS = 20


class RoundBuffers:
    """A batch is padded with whole requests that have index -1 and own no cache block.

    So a graph's query layout is a constant, and only `idx_mapping` tells who is in the batch.
    """

    def __init__(
        self,
        shapes: list[RoundShape],
        states: RequestState,
        inputs: InputBuffers,
        settings: SamplingSettings,
    ) -> None:
        self.inputs = inputs  # vLLM's own, which the target's graphs read
        rows = round_up(max(shape.rows for shape in shapes), 2)
        tokens = max(shape.num_tokens for shape in shapes)
        self._max_query_len = states.num_speculative_steps + 1

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=states.device)

        # Set by the host when the batch changes.
        self.settings = settings
        self._batch = zeros(2, rows, dtype=torch.int64).fill_(PAD_INDEX)
        # [rows] Each row's request, and how many drafts the scheduler gave it.
        self.idx_mapping, self.num_scheduled_drafts = self._batch

        # Set by the host in each step with a grammar. A row's masks are consecutive.
        self.grammar_bitmask = zeros(tokens, cdiv(states.vocab_size, 32))
        self.first_grammar_mask = zeros(rows).fill_(-1)
        self._grammar_rows: list[int] = []

        # [tokens] Written by the inputs stage.
        self.expanded_idx_mapping = zeros(tokens, dtype=torch.int64)
        self.expanded_local_pos = zeros(tokens)  # in a tree, each node's depth
        self.parents = zeros(tokens)  # the token of its row that each follows
        self.draft_sampled = zeros(tokens)  # the input ids, with -1 for a missing draft
        # vLLM's sampling kernels cannot skip a row. For them a pad row names request 0, whose
        # state they only read.
        self.readable_idx_mapping = zeros(rows, dtype=torch.int64)
        self.readable_expanded_idx_mapping = zeros(tokens, dtype=torch.int64)

        # Written by the verify stage.
        self.num_sampled = zeros(rows)
        self.num_rejected = zeros(rows)
        self.num_wrong = zeros(rows)  # the rejected drafts, without the missing ones
        self.packed_output = zeros(rows, FIRST_TOKEN + self._max_query_len)
        columns = 1 + min(MAX_LOGPROBS, states.vocab_size)  # the sampled token's comes first
        self.logprob_token_ids = zeros(tokens, columns)
        self.logprobs = zeros(tokens, columns, dtype=torch.float32)
        self.token_ranks = zeros(tokens)

        # For a row that sampled nothing, the drafter loads its request's next prompt token.
        # Only pad rows do, at index -1: this view has a valid token before its start.
        self.next_prefill_tokens = zeros(8)[4:]

    def load_batch(self, idx_mapping: np.ndarray, num_drafts: np.ndarray) -> None:
        """Put these requests in the first rows, and pad the others."""
        batch = np.full(self._batch.shape, PAD_INDEX, dtype=np.int64)
        batch[:, : len(idx_mapping)] = idx_mapping, num_drafts
        async_tensor_h2d(batch, out=self._batch)
        self.settings.upload()

    def load_grammar(
        self, grammar: GrammarOutput | None, req_ids: list[str], query_len: int
    ) -> None:
        """The scheduler sends masks for the greatest depth, and only the first few are in use."""
        first_masks = []
        if grammar is not None:
            constrained, bitmask = grammar.structured_output_request_ids, grammar.grammar_bitmask
            masks = bitmask.reshape(len(constrained), self._max_query_len, -1)[:, :query_len]
            used = self.grammar_bitmask[: len(constrained) * query_len]
            async_tensor_h2d(masks.reshape(used.shape), out=used)
            first = {req_id: index * query_len for index, req_id in enumerate(constrained)}
            first_masks = [first.get(req_id, -1) for req_id in req_ids]
        if first_masks != self._grammar_rows:
            padding = [-1] * (len(self.first_grammar_mask) - len(first_masks))
            async_tensor_h2d(first_masks + padding, out=self.first_grammar_mask)
            self._grammar_rows = first_masks

    def input_batch(self, shape: RoundShape, seq_len_bound: int) -> InputBatch:
        """vLLM's description of any batch of `shape`. It overwrites the input buffers."""
        return replace(
            InputBatch.make_dummy(shape.rows, shape.num_tokens, self.inputs),
            idx_mapping=self.idx_mapping[: shape.rows],
            num_draft_tokens=shape.rows * shape.drafts.nodes,
            num_draft_tokens_per_req=np.full(shape.rows, shape.drafts.nodes, dtype=np.int32),
            seq_lens_cpu_upper_bound=torch.full(
                (shape.rows,), seq_len_bound, dtype=torch.int32, device="cpu"
            ),
        )
