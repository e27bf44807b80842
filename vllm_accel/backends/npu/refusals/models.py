"""The models and checkpoints that the NPU cannot serve."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_accel.backends.npu import weight_limits
from vllm_accel.backends.npu.refusals.base import (
    DROP,
    Refusal,
    flags,
    in_models,
    join,
    speculative_keys,
    unless,
)

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# The only hybrids, and the only models with a vision tower.
QWEN3_5 = (
    "Qwen3_5ForCausalLM",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM",
    "Qwen3_5MoeForConditionalGeneration",
)
QWEN3_5_HEADS = ("Qwen3_5MTP", "Qwen3_5MoeMTP")
# MiMo is a Qwen2 with a multi-token prediction head.
ARCHITECTURES = (
    "LlamaForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "MiMoForCausalLM",
    *QWEN3_5,
)
DRAFT_ARCHITECTURES = (
    "EagleLlamaForCausalLM",
    "Eagle3LlamaForCausalLM",
    "LlamaForCausalLMEagle3",
    "Eagle3Qwen3ForCausalLM",
    "MiMoMTPModel",
    *QWEN3_5_HEADS,
)
DTYPES = ("bfloat16", "float16")
HEAD_SIZES = (64, 128, 256)
MAX_HEADS_PER_KV_HEAD = 64  # from the page of `npu_fused_infer_attention_score`


def _other_family(model: "ModelConfig") -> str:
    known = DRAFT_ARCHITECTURES if model.runner_type == "draft" else ARCHITECTURES
    return unless(any(name in known for name in model.architectures), join(model.architectures))


def _unless_qwen3_5(has: Callable[["ModelConfig"], bool]) -> Callable[["VllmConfig"], str]:
    known = {*QWEN3_5, *QWEN3_5_HEADS}
    return in_models(lambda m: has(m) and known.isdisjoint(m.architectures) and m.architectures[0])


def _other_dtype(model: "ModelConfig") -> str:
    name = str(model.dtype).removeprefix("torch.")
    return unless(name in DTYPES, name)


def _other_heads(model: "ModelConfig") -> str:
    size = model.get_head_size()
    group = model.hf_text_config.num_attention_heads // model.get_total_num_kv_heads()
    return unless(size in HEAD_SIZES, f"head size {size}") or unless(
        group <= MAX_HEADS_PER_KV_HEAD, f"{group} query heads for each KV head"
    )


def _other_convolution(model: "ModelConfig") -> str:
    taps = getattr(model.hf_text_config, "linear_conv_kernel_dim", 4)
    return unless(taps == 4, f"{taps} taps")


def _ignored_windows(model: "ModelConfig") -> str:
    """vLLM's own Qwen3 gives such a model full attention in every layer, without a word."""
    mixed = len(set(getattr(model.hf_text_config, "layer_types", None) or ())) > 1
    return (
        model.architecture
        if mixed
        and model.architecture == "Qwen3ForCausalLM"
        and not model.using_transformers_backend()
        else ""
    )


_DENSE = "Serve a Llama, Qwen2, Qwen3, Qwen3-MoE or MiMo text model, or Qwen3.5."

REFUSALS = (
    Refusal(
        "hybrid and recurrent models other than Qwen3.5",
        _unless_qwen3_5(lambda m: m.is_hybrid or m.is_attention_free),
        _DENSE,
    ),
    Refusal(
        "latent attention", in_models(lambda m: m.is_deepseek_mla and m.architectures[0]), _DENSE
    ),
    Refusal(
        "multimodal models other than Qwen3.5",
        _unless_qwen3_5(lambda m: m.is_multimodal_model),
        _DENSE,
    ),
    Refusal(
        "pooling",
        in_models(lambda m: m.runner_type == "pooling" and m.architectures[0]),
        "Serve a model that generates text, without --runner pooling or --convert.",
    ),
    Refusal(
        "this model family",
        in_models(_other_family),
        f"{_DENSE} A draft head must be Llama-shaped EAGLE or EAGLE-3, Qwen3 EAGLE-3, or the "
        "model's own MTP head.",
    ),
    Refusal(
        "quantisation",
        lambda c: (
            in_models(weight_limits.other_quantisation)(c)
            or speculative_keys("draft_lm_head_quantization")(c)
        ),
        "Use bfloat16 or float16 weights, or a compressed-tensors checkpoint with symmetric int8 "
        "weights and activations.",
    ),
    Refusal(
        "so many experts",
        in_models(weight_limits.too_many_experts),
        f"Use a model with at most {weight_limits.MAX_EXPERTS}.",
    ),
    Refusal(
        "int8 or expert layers this wide",
        lambda c: weight_limits.too_many_inputs(c.model_config, c.parallel_config),
        f"Raise --tensor-parallel-size until a rank has at most {weight_limits.MAX_SIDE} inputs.",
    ),
    Refusal(
        "experts through Transformers",
        in_models(lambda m: m.is_moe and m.using_transformers_backend() and m.architectures[0]),
        "Leave out --model-impl transformers.",
    ),
    Refusal(
        "other kernels or balancing for experts",
        lambda c: flags(
            moe_backend=c.kernel_config.moe_backend != "auto",
            enable_eplb=c.parallel_config.enable_eplb,
            expert_placement_strategy=c.parallel_config.expert_placement_strategy != "linear",
        ),
        DROP,
    ),
    Refusal("this dtype", in_models(_other_dtype), "Pass --dtype bfloat16 or --dtype float16."),
    Refusal(
        "this attention shape",
        in_models(_other_heads),
        f"Use a model with head size 64, 128 or 256 and at most {MAX_HEADS_PER_KV_HEAD} query "
        "heads for each KV head.",
    ),
    Refusal("this convolution", in_models(_other_convolution), "Use a model with 4 taps."),
    Refusal(
        "windows in only some layers of vLLM's Qwen3",
        in_models(_ignored_windows),
        "Pass --model-impl transformers.",
    ),
)
