"""Recognises a drafter from its checkpoint, without loading weights."""

from collections.abc import Collection
from copy import deepcopy
from typing import Any, get_args

from transformers import PreTrainedConfig
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.config.speculative import MTPModelTypes
from vllm.model_executor.models import registry
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_accel.config.drafter_kinds import Checkpoint, drafter_method, kind_names, recognise
from vllm_accel.config.weights import read_weights
from vllm_accel.errors import AccelError


def mtp_config(target: ModelConfig) -> PreTrainedConfig | None:
    """The configuration of the MTP drafter that vLLM would build from the target's."""
    if not target.hf_config.architectures:
        return None
    drafter = SpeculativeConfig.hf_config_override(deepcopy(target.hf_config))
    return drafter if drafter.model_type in get_args(MTPModelTypes) else None


def declares_mtp(target: ModelConfig) -> bool:
    """Whether the target's family has an MTP drafter of one module, which drafts at any depth."""
    return getattr(mtp_config(target), "n_predict", None) == 1


def recognise_drafter(model: str, revision: str | None) -> str:
    """The built-in method that serves the draft checkpoint `model`."""
    try:
        config, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
    except OSError as error:
        raise AccelError(
            f"The drafter {model!r} is no folder or Hub model with a readable config.json "
            f'({str(error).splitlines()[0]}). Check "model" in --speculative-config.'
        ) from error
    names: Collection[str] = ()
    unreadable = None
    try:
        names = read_weights(model, revision).tensors
    except AccelError as error:  # Dummy weights need no files. Otherwise a later check reports it.
        unreadable = error
    if method := _declared_method(config) or drafter_method(config, names):
        return method
    raise unreadable or AccelError(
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
                return resolve_obj_by_qualname(declared.speculator_config_class).base_method
    return None


def trained_block(method: str, model: str | None, revision: str | None) -> int | None:
    """How many drafts the drafter was trained to make at once, if it says."""
    if model is None:
        return None
    checkpoint = Checkpoint(PreTrainedConfig.get_config_dict(model, revision=revision)[0], ())
    kind = recognise(checkpoint, method)
    return kind.trained_block(checkpoint) if kind else None
