"""How much of vLLM's sampler a batch needs."""

from enum import IntEnum
from typing import cast

import numpy as np
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_accel.backends.base import DeviceBackend, TopPSampler

# A sampler's first logits processors. Any further one is the user's own.
BuiltInProcessors = tuple[LogitBiasState, PenaltiesState, BadWordsState]
NUM_BUILT_IN_PROCESSORS = 3


class Sampling(IntEnum):
    """Each level can also serve the requests of those below it."""

    RAW = 0  # greedy, or temperature 1
    SCALED = 1  # other temperatures
    TOP_P = 2
    FILTERED = 3  # top-k too
    FULL = 4  # every setting that changes the logits, and grammars
    LOGPROBS = 5


def built_in_processors(sampler: Sampler) -> BuiltInProcessors:
    return cast(BuiltInProcessors, tuple(sampler.logits_processors[:NUM_BUILT_IN_PROCESSORS]))


def level_of(sampler: Sampler, idx_mapping: np.ndarray) -> Sampling:
    """What it takes to draw these requests' tokens, apart from grammars and logprobs."""
    if not sampler.may_mask_logits[idx_mapping].any():
        scaled = sampler.needs_logits_processing[idx_mapping].any()
        return Sampling.SCALED if scaled else Sampling.RAW
    if len(sampler.logits_processors) > NUM_BUILT_IN_PROCESSORS:
        return Sampling.FULL
    logit_bias, penalties, bad_words = built_in_processors(sampler)
    states, thinking = sampler.sampling_states, sampler.thinking_budget_state
    in_use = [
        logit_bias.use_logit_bias,
        penalties.use_penalty,
        bad_words.num_bad_words.np,
        states.min_p.np,
    ]
    if thinking.enabled:
        in_use.append(thinking.use_thinking_budget)
    if any(setting[idx_mapping].any() for setting in in_use):
        return Sampling.FULL
    top_k = (states.top_k.np[idx_mapping] != states.vocab_size).any()
    return Sampling.FILTERED if top_k else Sampling.TOP_P


def top_p_sampler(sampler: Sampler, backend: DeviceBackend) -> TopPSampler | None:
    """The device's fused sampler, unless this engine must see the filtered logits."""
    needs_logits = sampler.logprobs_mode in PROCESSED_LOGPROBS_MODES or sampler.return_sampling_mask
    return None if needs_logits or sampler.use_fp64_gumbel else backend.top_p_sampler()
