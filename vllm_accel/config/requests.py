"""Refuses a request that vLLM's front end lets through, and that would end the engine."""

from typing import TYPE_CHECKING

import numpy as np
from vllm import envs
from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.v1.engine import EngineCoreRequest

_INT32, _INT64 = np.iinfo(np.int32), np.iinfo(np.int64)


def check_request(request: "EngineCoreRequest", vocab_size: int) -> None:
    """`request` is as the engine gets it, with the model's stop tokens added to the user's."""
    # vLLM allows a multimodal model any of its tokenizer's ids, even where no image replaces them.
    if not request.mm_features and request.prompt_embeds is None:
        _at_most(vocab_size - 1, max(request.prompt_token_ids or [0]), "prompt", "highest token id")
    if (params := request.sampling_params) is not None:
        _check_token_lists(params, vocab_size)
        _check_numbers(params, vocab_size, request)


def _check_token_lists(params: "SamplingParams", vocab_size: int) -> None:
    from vllm.v1.worker.gpu.sample import logit_bias as worker

    allowed, biases = params.allowed_token_ids or (), params.logit_bias or ()
    _at_most(worker.MAX_NUM_ALLOWED_TOKEN_IDS, len(allowed), "allowed_token_ids", "length")
    _at_most(worker.MAX_NUM_LOGIT_BIAS_TOKENS, len(biases), "logit_bias", "length")

    counted = "length, with the model's end-of-text tokens,"
    # The engine checks this limit again as it decodes the request, in a thread that must not fail.
    stops = params.stop_token_ids or ()
    _at_most(envs.VLLM_MAX_STOP_TOKEN_IDS, len(stops), "stop_token_ids", counted)
    if params.min_tokens:
        masked, counted = params.all_stop_token_ids, f"{counted} when min_tokens is set,"
        _at_most(worker.MAX_NUM_STOP_TOKEN_IDS, len(masked), "stop_token_ids", counted)

    # vLLM compares these with the tokenizer's size, and masks logits past the request's own row.
    highest = max((max(word) for word in params.bad_words_token_ids or ()), default=0)
    _at_most(vocab_size - 1, highest, "bad_words", "highest token id")


def _check_numbers(params: "SamplingParams", vocab_size: int, request: "EngineCoreRequest") -> None:
    from vllm.utils import length_from_prompt_token_ids_or_embeds

    # --max-logprobs may be larger than the vocabulary.
    _at_most(vocab_size, params.logprobs or 0, "logprobs", "value")
    _at_most(vocab_size, params.prompt_logprobs or 0, "prompt_logprobs", "value")

    prompt = length_from_prompt_token_ids_or_embeds(request.prompt_token_ids, request.prompt_embeds)
    _at_most(_INT32.max - prompt, params.max_tokens or 0, "max_tokens", "value")

    # Each of the n replies takes the next seed.
    highest_seed = _INT64.max - (params.n - 1)
    if params.seed is not None and not _INT64.min <= params.seed <= highest_seed:
        raise VLLMValidationError(
            f"seed is {params.seed}, and must be from {_INT64.min} to {highest_seed}.",
            parameter="seed",
        )


def _at_most(limit: int, found: int, parameter: str, measure: str) -> None:
    if found > limit:
        raise VLLMValidationError(
            f"{parameter}: its {measure} is {found}, and the limit is {limit}.", parameter=parameter
        )
