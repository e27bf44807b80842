"""Refuses a request that vLLM's front end lets through, and that would end the engine."""

from typing import TYPE_CHECKING, Any

import numpy as np
from vllm import envs
from vllm.exceptions import VLLMValidationError

if TYPE_CHECKING:
    from vllm import SamplingParams
    from vllm.config import ModelConfig
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.v1.engine import EngineCoreRequest

_INT32, _INT64 = np.iinfo(np.int32), np.iinfo(np.int64)
# These take embeddings as their vision tower writes them. Other families reshape theirs.
_QWEN_VISION = {"qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"}


def check_request(request: "EngineCoreRequest", model: "ModelConfig") -> None:
    """`request` is as the engine gets it, with the model's stop tokens added to the user's."""
    vocab_size = model.get_vocab_size()
    # vLLM allows a multimodal model any of its tokenizer's ids, even where no image replaces them.
    if not request.mm_features and request.prompt_embeds is None:
        _at_most(vocab_size - 1, max(request.prompt_token_ids or [0]), "prompt", "highest token id")
    if (params := request.sampling_params) is not None:
        _check_token_lists(params, vocab_size)
        _check_numbers(params, vocab_size, request)
    if request.mm_features and model.hf_config.model_type in _QWEN_VISION:
        for feature in request.mm_features:
            _check_embeddings(feature, model)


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


def _check_embeddings(feature: "MultiModalFeatureSpec", model: "ModelConfig") -> None:
    """`--enable-mm-embeds` lets a request bring the vision tower's output, with its grid."""
    name, grid = f"{feature.modality}_embeds", f"{feature.modality}_grid_thw"
    if feature.data is None or name not in feature.data:
        return
    fields: dict[str, Any] = feature.data.get_data()
    tower = model.hf_config.vision_config
    tokens = int(fields[grid].prod()) // tower.spatial_merge_size**2
    levels = 1
    # With both limits at 0, vLLM builds no tower, and then takes no deepstack features.
    if any(map(model.get_multimodal_config().get_limit_per_prompt, ("image", "video"))):
        levels += len(getattr(tower, "deepstack_visual_indexes", ()))
    found, expected = list(fields[name].shape), [tokens, levels * tower.out_hidden_size]
    if found != expected:
        raise VLLMValidationError(
            f"{name}: its shape is {found}, and with this {grid} it must be {expected}.",
            parameter=name,
        )


def _at_most(limit: int, found: int, parameter: str, measure: str) -> None:
    if found > limit:
        raise VLLMValidationError(
            f"{parameter}: its {measure} is {found}, and the limit is {limit}.", parameter=parameter
        )
