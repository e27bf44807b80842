"""Each request's sampling settings, at fixed addresses.

vLLM rotates these vectors between host buffers, so a graph cannot read its copies.
"""

from collections import defaultdict

import numpy as np
import torch
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor

from vllm_accel.round.parts import RunnerParts
from vllm_accel.round.sampling import built_in_processors

# Each vector follows this many entries of -1. So index -1 can be read, and rows stay aligned.
_MARGIN = 4


class SamplingSettings:
    """Index it with one of vLLM's vectors to get the fixed copy, [max_num_reqs]."""

    def __init__(self, parts: RunnerParts) -> None:
        self._size = parts.req_states.max_num_reqs
        by_dtype = defaultdict(list)
        for vector in _vectors(parts):
            by_dtype[vector.dtype].append(vector)
        # One table for each dtype, so that a few copies upload all of them.
        self._tables: list[tuple[list[UvaBackedTensor], torch.Tensor]] = []
        self._copies: dict[UvaBackedTensor, torch.Tensor] = {}
        width = round_up(_MARGIN + self._size, _MARGIN)
        for dtype, vectors in by_dtype.items():
            table = torch.empty(len(vectors), width, dtype=dtype, device=parts.device)
            self._tables.append((vectors, table))
            self._copies |= zip(vectors, table[:, _MARGIN : _MARGIN + self._size], strict=True)
        self.upload()

    def __getitem__(self, vector: UvaBackedTensor) -> torch.Tensor:
        return self._copies[vector]

    def upload(self) -> None:
        for vectors, table in self._tables:
            values = np.full(table.shape, -1, dtype=vectors[0].np.dtype)
            values[:, _MARGIN : _MARGIN + self._size] = [vector.np for vector in vectors]
            async_tensor_h2d(values, out=table)


def _vectors(parts: RunnerParts) -> list[UvaBackedTensor]:
    states, thinking = parts.sampler.sampling_states, parts.sampler.thinking_budget_state
    bias, penalties, bad_words = built_in_processors(parts.sampler)
    rope = parts.model_state.rope_state
    return [
        *(states.temperature, states.seeds, states.top_k, states.top_p, states.min_p),
        *(bias.num_allowed_token_ids, bias.num_logit_bias, bias.min_lens),
        *(bias.num_stop_token_ids, bias.restore_when_all_masked),
        *(penalties.repetition_penalty, penalties.frequency_penalty, penalties.presence_penalty),
        *(bad_words.num_bad_words, parts.req_states.prompt_len),
        *([thinking.thinking_token_budget] if thinking.enabled else []),
        *([rope.prefill_delta] if rope is not None else []),
    ]
