"""Each request's sampling settings, at fixed addresses.

vLLM rotates these vectors between host buffers, so a graph cannot read its copies.
"""

from collections import defaultdict

import numpy as np
import torch
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.round.sampling import built_in_processors

# Each vector follows this many entries of -1. So index -1 can be read, and rows stay aligned.
_MARGIN = 4


class SamplingSettings:
    """Index it with one of vLLM's vectors to get the fixed copy, [max_num_reqs]."""

    def __init__(
        self, sampler: Sampler, req_states: RequestState, model_state: DefaultModelState
    ) -> None:
        self._size = req_states.max_num_reqs
        by_dtype = defaultdict(list)
        for vector in _vectors(sampler, req_states, model_state):
            by_dtype[vector.dtype].append(vector)
        # One table for each dtype, so that a few copies upload all of them.
        self._tables: list[tuple[list[UvaBackedTensor], torch.Tensor]] = []
        self._copies: dict[UvaBackedTensor, torch.Tensor] = {}
        width = round_up(_MARGIN + self._size, _MARGIN)
        for dtype, vectors in by_dtype.items():
            table = torch.empty(len(vectors), width, dtype=dtype, device=req_states.device)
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


def _vectors(
    sampler: Sampler, req_states: RequestState, model_state: DefaultModelState
) -> list[UvaBackedTensor]:
    states, thinking = sampler.sampling_states, sampler.thinking_budget_state
    bias, penalties, bad_words = built_in_processors(sampler)
    vectors = [states.temperature, states.seeds, states.top_k, states.top_p, states.min_p]
    vectors += [bias.num_allowed_token_ids, bias.num_logit_bias, bias.min_lens]
    vectors += [bias.num_stop_token_ids, bias.restore_when_all_masked]
    vectors += [penalties.repetition_penalty, penalties.frequency_penalty]
    vectors += [penalties.presence_penalty, bad_words.num_bad_words, req_states.prompt_len]
    if states.draft_temperature is not states.temperature:  # draft_temperature_scale
        vectors.append(states.draft_temperature)
    if thinking.enabled:
        vectors.append(thinking.thinking_token_budget)
    if model_state.rope_state is not None:
        vectors.append(model_state.rope_state.prefill_delta)
    return vectors
