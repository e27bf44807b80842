"""The model families that have been compared with Transformers. Others start with a warning."""

from typing import TYPE_CHECKING

from vllm_accel.backends.npu.refusals.base import models_of
from vllm_accel.logger import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

TESTED = (
    "DeepseekV2ForCausalLM",
    "DeepseekV32ForCausalLM",
    "DeepseekV3ForCausalLM",
    "Gemma3ForCausalLM",
    "Glm4ForCausalLM",
    "Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM",
    "GlmMoeDsaForCausalLM",
    "LlamaForCausalLM",
    "MiMoForCausalLM",
    "MiniMaxM2ForCausalLM",
    "MistralForCausalLM",
    "MixtralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3ForCausalLM",
    "Qwen3ForSequenceClassification",
    "Qwen3MoeForCausalLM",
    "Qwen3NextForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)
TESTED_DRAFTERS = (
    "DFlashDraftModel",
    "DeepSeekMTPModel",
    "DeepseekV32MTPModel",
    "Eagle3LlamaForCausalLM",
    "Eagle3Qwen3ForCausalLM",
    "EagleLlamaForCausalLM",
    "Glm4MoeLiteMTPModel",
    "Glm4MoeMTPModel",
    "LlamaForCausalLMEagle3",
    "MiMoMTPModel",
    "Qwen3DSparkModel",
    "Qwen3NextMTP",
    "Qwen3_5MTP",
    "Qwen3_5MoeMTP",
)


def warn_of_untested(config: "VllmConfig") -> None:
    for model in models_of(config):
        tested = TESTED + TESTED_DRAFTERS if model.runner_type == "draft" else TESTED
        if not any(name in tested for name in model.architectures):
            logger.warning_once(
                "vllm_accel: %s is untested on the NPU. Its configuration needs nothing that the "
                "NPU lacks, and its layers are checked before weights load. Compare its replies "
                "with vllm-ascend's before you rely on it.",
                model.architecture,
            )
