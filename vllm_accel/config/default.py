"""Decides whether a checkpoint's own MTP drafter runs when nothing is said about speculation.

A default must never turn a working command into a failure, or take much away.
"""

from vllm.config import ModelConfig

from vllm_accel.config.checkpoints import declares_mtp
from vllm_accel.config.weights import Weights, read_weights
from vllm_accel.errors import AccelError

# The model types that draft without being asked. Others must ask for `auto`, because vLLM
# refuses the MTP drafters of some.
DEFAULT_FAMILIES = ("qwen3_5", "qwen3_next")


def target_weights(target: ModelConfig) -> Weights:
    try:
        return read_weights(target.model, target.revision)
    except AccelError:  # vLLM's loader reports it, or has dummy weights and reads no file
        return Weights()


def bundles_mtp(target: ModelConfig) -> bool:
    """Whether a default family's drafter is in the weights too: fine-tunes often drop it."""
    return (
        target.runner_type == "generate"
        and target.hf_config.model_type.startswith(DEFAULT_FAMILIES)
        and declares_mtp(target)
        and any("mtp" in name for name in target_weights(target).tensors)
    )


def lacks_mtp_tensors(target: ModelConfig, weights: Weights) -> bool:
    """Whether these weights are known to hold no MTP drafter."""
    known = target.hf_config.model_type.startswith(DEFAULT_FAMILIES) or hasattr(
        target.hf_text_config, "num_nextn_predict_layers"
    )
    # DeepSeek's is stored as one more layer.
    markers = ("mtp", "nextn", "eh_proj", f"layers.{target.get_total_num_hidden_layers()}.")
    found = any(marker in name for name in weights.tensors for marker in markers)
    return bool(known and weights.tensors and not found)
