"""The models and checkpoints that the NPU cannot serve."""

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
from vllm_accel.backends.npu.refusals.latent import is_sparse

if TYPE_CHECKING:
    from vllm.config import ModelConfig

DTYPES = ("bfloat16", "float16")
HEAD_SIZES = (64, 128, 256)
MAX_HEADS_PER_KV_HEAD = 64  # from the page of `npu_fused_infer_attention_score`
# Keys of `config.json` that ask for attention which the NPU lacks.
_ATTENTION_KEYS = {
    "attn_logit_softcapping": "a soft cap",
    "attention_chunk_size": "chunked attention",
    "num_kv_shared_layers": "layers that share a KV cache",
}


def _other_attention(model: "ModelConfig") -> str:
    text = model.hf_text_config
    sparse = any("sparse" in kind for kind in getattr(text, "layer_types", None) or ())
    sparse |= hasattr(text, "index_topk")
    return join(
        [
            *(getattr(text, key, None) and need for key, need in _ATTENTION_KEYS.items()),
            sparse and not is_sparse(model) and "sparse attention other than DeepSeek-V3.2's",
            text.model_type == "gpt_oss" and "sinks",
            model.uses_alibi and "ALiBi",
            model.is_encoder_decoder and "cross-attention",
        ]
    )


def _other_recurrence(model: "ModelConfig") -> str:
    delta_net = hasattr(model.hf_text_config, "linear_num_value_heads")
    return unless(delta_net or not (model.is_hybrid or model.is_attention_free), model.architecture)


def _other_dtype(model: "ModelConfig") -> str:
    name = str(model.dtype).removeprefix("torch.")
    return unless(name in DTYPES, name)


def _other_heads(model: "ModelConfig") -> str:
    if model.is_deepseek_mla:  # `latent` has its rules
        return ""
    size = model.get_head_size()
    group = model.hf_text_config.num_attention_heads // model.get_total_num_kv_heads()
    return unless(size in HEAD_SIZES, f"head size {size}") or unless(
        group <= MAX_HEADS_PER_KV_HEAD, f"{group} query heads for each KV head"
    )


def _other_convolution(model: "ModelConfig") -> str:
    taps = getattr(model.hf_text_config, "linear_conv_kernel_dim", 4)
    return unless(taps == 4, f"{taps} taps")


def _ignored_windows(model: "ModelConfig") -> str:
    """vLLM's own Qwen3 gives such a model full attention in every layer, and does not warn."""
    mixed = len(set(getattr(model.hf_text_config, "layer_types", None) or ())) > 1
    return (
        model.architecture
        if mixed
        and model.architecture == "Qwen3ForCausalLM"
        and not model.using_transformers_backend()
        else ""
    )


_ELSEWHERE = "Try vllm-ascend for this model."

REFUSALS = (
    Refusal("recurrent layers other than Gated DeltaNet", in_models(_other_recurrence), _ELSEWHERE),
    Refusal("this kind of attention", in_models(_other_attention), _ELSEWHERE),
    Refusal(
        "two-way attention over images",
        in_models(lambda m: m.is_mm_prefix_lm and m.architectures[0]),
        "Pass --language-model-only to serve its text model.",
    ),
    Refusal(
        "pooling with an encoder",
        in_models(
            lambda m: (
                m.runner_type == "pooling" and m.attn_type == "encoder_only" and m.architecture
            )
        ),
        "Serve a causal model, such as Qwen3-Embedding or Qwen3-Reranker.",
    ),
    Refusal(
        "quantisation",
        lambda c: (
            in_models(weight_limits.other_quantisation)(c)
            or speculative_keys("draft_lm_head_quantization")(c)
        ),
        "Use bfloat16 or float16 weights, a ModelSlim checkpoint, or a compressed-tensors one with "
        "symmetric int8 weights and activations.",
    ),
    Refusal(
        "this ModelSlim checkpoint",
        weight_limits.other_modelslim_types,
        "Use one whose layers are W8A8, W8A8_DYNAMIC, W8A8_MIX or W4A8_DYNAMIC with a scale for "
        "each output, and whose attention and KV cache are not quantised.",
    ),
    Refusal(
        "this drafter with a QuaRot checkpoint",
        weight_limits.drafter_misses_rotation,
        "Use the checkpoint's own MTP drafter, or a plain EAGLE-3 one.",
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
        "Leave out --model-impl transformers, or serve a model that vLLM has its own code for.",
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
