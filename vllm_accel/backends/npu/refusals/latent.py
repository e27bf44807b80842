"""The shapes of latent attention that CANN's operators take."""

from typing import TYPE_CHECKING

from vllm_accel.backends.npu.refusals.base import DROP, Refusal, in_models, join, models_of, unless

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

LATENT_SIZE, ROTARY_SIZE, HEAD_SIZE = 512, 64, 128
_SIZES = {
    "kv_lora_rank": LATENT_SIZE,
    "qk_rope_head_dim": ROTARY_SIZE,
    "qk_nope_head_dim": HEAD_SIZE,
    "v_head_dim": HEAD_SIZE,
}
_HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
# The longest query that vllm-ascend gives the paged latent kernel.
MAX_DECODE_TOKENS = 16


def _other_shape(model: "ModelConfig") -> str:
    if not model.is_deepseek_mla:
        return ""
    text = model.hf_text_config
    sizes = {key: getattr(text, key, None) for key in _SIZES}
    return join(
        [
            *(unless(size == _SIZES[key], f"{key} {size}") for key, size in sizes.items()),
            unless(text.num_attention_heads in _HEAD_COUNTS, f"{text.num_attention_heads} heads"),
            unless(getattr(text, "rope_interleave", True), "a rotary that is not interleaved"),
            unless(not getattr(text, "mla_use_nope", False), "no rotary"),
        ]
    )


def _other_implementation(model: "ModelConfig") -> str:
    return join(
        [
            model.is_deepseek_mla and not model.use_mla and "VLLM_MLA_DISABLE",
            model.is_deepseek_mla and model.using_transformers_backend() and "--model-impl",
        ]
    )


def _other_cache_groups(config: "VllmConfig") -> str:
    """Groups share their pages, and `LatentCache` does not keep a block within one."""
    models = models_of(config)
    if not any(model.is_deepseek_mla for model in models):
        return ""
    return join(
        (model.is_hybrid or model.get_sliding_window()) and model.architecture for model in models
    )


def _too_deep(config: "VllmConfig") -> str:
    drafts = config.num_speculative_tokens
    latent = any(model.is_deepseek_mla for model in models_of(config))
    return unless(not latent or drafts < MAX_DECODE_TOKENS, f"{drafts} drafts")


REFUSALS = (
    Refusal(
        "latent attention of this shape",
        in_models(_other_shape),
        "Serve a model with DeepSeek-V3's attention sizes and a power of two of heads, up to 128.",
    ),
    Refusal("latent attention by other code", in_models(_other_implementation), DROP),
    Refusal(
        "latent attention beside windows or recurrent layers",
        _other_cache_groups,
        "Use a model and a drafter that have only full attention.",
    ),
    Refusal(
        "so many drafts with latent attention",
        _too_deep,
        f'Set "num_speculative_tokens" to {MAX_DECODE_TOKENS - 1} or less.',
    ),
)
