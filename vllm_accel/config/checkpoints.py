"""Recognises a drafter from its checkpoint, without loading weights."""

from copy import deepcopy
from typing import get_args

from transformers import PreTrainedConfig
from vllm.config import ModelConfig, SpeculativeConfig
from vllm.config.speculative import MTPModelTypes
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_accel.config.heads import head_method
from vllm_accel.errors import AccelError

# The model types that draft without being asked. Others must ask for `auto`: vLLM refuses
# the MTP heads of some, and a default must not fail a command that works.
DEFAULT_FAMILIES = ("qwen3_5", "qwen3_next")


def _as_mtp(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """The configuration of the MTP head that vLLM would build from `config`."""
    head = SpeculativeConfig.hf_config_override(deepcopy(config))
    return head if head.model_type in get_args(MTPModelTypes) else None


def declares_mtp(target: ModelConfig) -> bool:
    """Whether the target's family has an MTP head of one module, which drafts at any depth."""
    head = _as_mtp(target.hf_config) if target.hf_config.architectures else None
    return head is not None and getattr(head, "n_predict", None) == 1


def bundles_mtp(target: ModelConfig) -> bool:
    """Whether a default family's head is in the weights too: fine-tunes often drop it."""
    if not target.hf_config.model_type.startswith(DEFAULT_FAMILIES) or not declares_mtp(target):
        return False
    names = get_safetensors_params_metadata(target.model, revision=target.revision)
    return any("mtp" in name for name in names)


def recognise_head(model: str, revision: str | None) -> str:
    """The built-in method that serves the draft checkpoint `model`."""
    try:
        config, _ = PreTrainedConfig.get_config_dict(model, revision=revision)
    except OSError as error:
        raise AccelError(
            f"The drafter {model!r} is no folder or Hub model with a readable config.json "
            f'({str(error).splitlines()[0]}). Check "model" in --speculative-config.'
        ) from error
    if method := head_method(config, get_safetensors_params_metadata(model, revision=revision)):
        return method
    raise AccelError(
        f"method 'auto' found no EAGLE, EAGLE-3 or MTP head in {model!r}. Check the path, or name "
        "the method and num_speculative_tokens in --speculative-config."
    )
