"""The shapes of latent attention that CANN's operators take."""

from typing import TYPE_CHECKING

from vllm_accel.backends.npu.refusals.base import DROP, Refusal, in_models, join, models_of, unless

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

LATENT_SIZE, ROTARY_SIZE, HEAD_SIZE, INDEX_SIZE = 512, 64, 128, 128
SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "DeepseekV32MTPModel")
# The values that each key of `config.json` may have.
_SIZES = {
    "kv_lora_rank": [LATENT_SIZE],
    "qk_rope_head_dim": [ROTARY_SIZE],
    "qk_nope_head_dim": [HEAD_SIZE, 192],
    "v_head_dim": [HEAD_SIZE, 256],
    "num_attention_heads": range(1, 129),
}
_INDEX_SIZES = {
    "index_head_dim": [INDEX_SIZE],
    "index_n_heads": range(1, 65),
    "index_topk": range(1, 2049),
}
# The longest query that vllm-ascend gives the paged latent kernel.
MAX_DECODE_TOKENS = 16


def is_sparse(model: "ModelConfig") -> bool:
    """Whether it has the one kind of sparse attention that the NPU serves."""
    return model.architecture in SPARSE_MODELS


def _other_shape(model: "ModelConfig") -> str:
    if not model.is_deepseek_mla:
        return ""
    text = model.hf_text_config
    allowed = _SIZES | _INDEX_SIZES if is_sparse(model) else _SIZES
    sizes = {key: getattr(text, key, None) for key in allowed}
    return join(
        [
            *(unless(size in allowed[key], f"{key} {size}") for key, size in sizes.items()),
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
    """A layer's `PagedRows` need its block table, and so must be in its cache group."""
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
        "Serve a model with the attention sizes of DeepSeek-V3 or GLM-5, and up to 128 heads.",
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
