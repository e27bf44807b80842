"""Reads, recognises and translates a drafter's checkpoint, without loading weights."""

from collections.abc import Collection
from contextlib import suppress
from copy import deepcopy
from pkgutil import resolve_name
from typing import Any, get_args

from pydantic import BaseModel, NonNegativeInt, PositiveInt, ValidationError
from transformers import PreTrainedConfig
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.config.speculative import MTPModelTypes
from vllm.model_executor.models import registry

from vllm_accel.config.drafter_dialects import Changes, Checkpoint, named_taps, unsupported_parts
from vllm_accel.config.drafter_kinds import KINDS, kind_names, recognise
from vllm_accel.config.weights import read_weights
from vllm_accel.errors import AccelError
from vllm_accel.logger import logger


class _Settings(BaseModel, strict=True):
    """The types of a drafter's own settings. Transformers checks those of its layers."""

    architectures: list[str] | None = None
    speculators_model_type: str | None = None
    eagle_config: "_Settings | None" = None
    dflash_config: "_Settings | None" = None
    eagle_aux_hidden_state_layer_ids: list[int] | None = None
    aux_hidden_state_layer_ids: list[int] | None = None
    aux_hidden_states_layer_ids: list[int] | None = None
    dspark_target_layer_ids: list[int] | None = None
    target_layer_ids: list[int] | None = None
    layer_ids: list[int] | None = None
    num_target_layers: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    block_size: PositiveInt | None = None
    conv_kernel_size: PositiveInt | None = None
    conv_group_size: PositiveInt | None = None
    selector_rank: PositiveInt | None = None
    markov_rank: NonNegativeInt | None = None
    mask_token_id: NonNegativeInt | None = None


def mtp_config(target: ModelConfig) -> PreTrainedConfig | None:
    """The configuration of the MTP drafter that vLLM would build from the target's."""
    if not target.hf_config.architectures:
        return None
    drafter = SpeculativeConfig.hf_config_override(deepcopy(target.hf_config))
    return drafter if drafter.model_type in get_args(MTPModelTypes) else None


def declares_mtp(target: ModelConfig) -> bool:
    """Whether the target's family has an MTP drafter of one module, which drafts at any depth."""
    return getattr(mtp_config(target), "n_predict", None) == 1


def _read_config(model: str, revision: str | None) -> dict[str, Any]:
    try:
        config, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
    except (OSError, TypeError, ValueError) as error:  # TypeError, if it is no JSON object
        raise AccelError(
            f"The drafter {model!r} is no folder or Hub model with a readable config.json "
            f'({str(error).splitlines()[0]}). Check "model" in --speculative-config.'
        ) from error
    try:
        _Settings.model_validate(config)
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        rule = "should be a JSON object" if fault["type"] == "model_type" else fault["msg"]
        raise AccelError(
            f"The drafter {model!r} has a malformed config.json: {key} "
            f"{rule.removeprefix('Input ')}, not {fault['input']!r}. Correct it, or export the "
            "drafter again."
        ) from None
    return config


def _read_checkpoint(model: str, revision: str | None) -> Checkpoint:
    config = _read_config(model, revision)
    names: Collection[str] = ()
    with suppress(AccelError):  # Dummy weights need no files. Otherwise a later check reports it.
        names = read_weights(model, revision).tensors
    return Checkpoint(config, names)


def recognise_drafter(model: str, revision: str | None) -> str:
    """The built-in method that serves the draft checkpoint `model`."""
    checkpoint = _read_checkpoint(model, revision)
    kind = recognise(checkpoint)
    changes = kind.translate(checkpoint) if kind else {}
    if method := _declared_method({**checkpoint.config, **changes}) or (kind and kind.method):
        return method
    read_weights(model, revision)  # A broken file is the likelier cause.
    raise AccelError(
        f"method 'auto' found no {kind_names()} drafter in {model!r}. Check the path, or "
        "name the method and num_speculative_tokens in --speculative-config."
    )


def _declared_method(config: dict[str, Any]) -> str | None:
    """vLLM's classes of block drafters name their method, which vLLM then insists on."""
    if "speculators_model_type" in config:  # vLLM replaces this format's architectures
        return None
    for name in config.get("architectures") or ():
        if name in registry._SPECULATIVE_DECODING_MODELS:
            declared = registry.ModelRegistry.models[name].inspect_model_cls()
            if declared.speculator_config_class:
                return resolve_name(declared.speculator_config_class).base_method
    return None


def trained_block(method: str, model: str | None, revision: str | None) -> int | None:
    """How many drafts the drafter was trained to make at once, if it says."""
    if model is None:
        return None
    checkpoint = _read_checkpoint(model, revision)
    kind = recognise(checkpoint, method)
    return kind.trained_block(checkpoint) if kind else None


def translate_drafter(speculation: SpeculativeConfig) -> Changes:
    """What to change in the drafter's configuration, which vLLM is about to read."""
    model, method = speculation.model, speculation.method
    target = speculation.target_model_config
    is_known = method is None or any(kind.method == method for kind in KINDS)
    if not is_known or model is None or model in (target.model, target.model_weights):
        return {}
    try:
        checkpoint = _read_checkpoint(model, speculation.revision)
    except AccelError as error:
        if isinstance(error.__cause__, OSError):  # vLLM reads more formats and places than we do
            return {}
        raise
    if part := next(unsupported_parts(checkpoint), None):
        raise AccelError(
            f"The drafter {model!r} has {part}, which vLLM cannot run. Give one of these "
            f"drafters: {kind_names()}."
        )
    if method is None and checkpoint.is_qwen3_dspark:  # as vLLM will find, whatever its rank
        method = "dspark"
    if (kind := recognise(checkpoint, method)) is None:
        return {}
    if kind.caveat:
        logger.warning("vllm_accel: the drafter %r is %s: %s.", model, kind.name, kind.caveat)
    taps_layers = (checkpoint.config.get("eagle_config") or {}).get("use_aux_hidden_state", True)
    if kind.taps_layers and taps_layers and not named_taps(checkpoint):
        logger.warning(
            "vllm_accel: the drafter %r does not say which of the target's layers it reads, so "
            "the usual ones are a guess. If few drafts are accepted, list them in its config.json "
            "as eagle_aux_hidden_state_layer_ids, where 1 is the first layer's output.",
            model,
        )
    return kind.translate(checkpoint)
