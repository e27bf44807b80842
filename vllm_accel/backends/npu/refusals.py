"""Everything that the NPU cannot do yet, in one table that is checked before weights load."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from vllm_accel.backends.npu import ranks, weight_limits
from vllm_accel.errors import AccelError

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
SPECULATIVE_METHODS = ("eagle", "eagle3", "mtp")
DTYPES = ("bfloat16", "float16")
HEAD_SIZES = (64, 128, 256)
BLOCK_SIZE = 128
# Limits from the page of `npu_fused_infer_attention_score`.
MAX_MODEL_LEN = 262_144
MAX_NUM_SEQS = 4096
MAX_HEADS_PER_KV_HEAD = 64


class Refusal(NamedTuple):
    name: str
    # What in the configuration asks for it, in the user's terms. Empty if nothing does.
    find: Callable[["VllmConfig"], str]
    cure: str

    def message(self, found: str) -> str:
        return f"The NPU does not support {self.name} ({found}). {self.cure}"


def _models(config: "VllmConfig") -> list["ModelConfig"]:
    spec = config.speculative_config
    drafts = [spec.draft_model_config] if spec and spec.method in SPECULATIVE_METHODS else []
    return [config.model_config, *drafts]


def _in_models(find: Callable[["ModelConfig"], object]) -> Callable[["VllmConfig"], str]:
    return lambda config: _join(find(model) for model in _models(config))


def _join(findings: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(str(found) for found in findings if found))


def _flags(**is_set: object) -> str:
    return _join(value and f"--{name.replace('_', '-')}" for name, value in is_set.items())


def _unless(allowed: bool, found: object) -> str:
    return "" if allowed else str(found)


def _speculative_keys(*names: str) -> Callable[["VllmConfig"], str]:
    return lambda c: _join(
        c.speculative_config and getattr(c.speculative_config, name) and name for name in names
    )


def _other_family(model: "ModelConfig") -> str:
    known = DRAFT_ARCHITECTURES if model.runner_type == "draft" else ARCHITECTURES
    return _unless(any(name in known for name in model.architectures), _join(model.architectures))


def _unless_qwen3_5(has: Callable[["ModelConfig"], bool]) -> Callable[["VllmConfig"], str]:
    known = {*QWEN3_5, *QWEN3_5_HEADS}
    return _in_models(lambda m: has(m) and known.isdisjoint(m.architectures) and m.architectures[0])


def _other_block_size(config: "VllmConfig") -> str:
    """A hybrid's blocks grow until one holds a recurrent state. Attention splits them again."""
    size = config.cache_config.block_size
    return _unless(
        size % BLOCK_SIZE == 0 if config.model_config.is_hybrid else size == BLOCK_SIZE, size
    )


def _other_recurrent_kernels(config: "VllmConfig") -> str:
    if not config.model_config.is_hybrid:
        return ""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    settings = (("VLLM_SSM_CONV_STATE_LAYOUT", "DS"), ("VLLM_GDN_DECODE_KERNEL", "cuda"))
    flags = _flags(
        gdn_prefill_backend=extra.get("gdn_prefill_backend", "auto") not in ("auto", "triton"),
        use_replayssm=config.cache_config.use_replayssm,
    )
    return _join([flags, *(os.getenv(name) == v and f"{name}={v}" for name, v in settings)])


def _other_convolution(model: "ModelConfig") -> str:
    taps = getattr(model.hf_text_config, "linear_conv_kernel_dim", 4)
    return _unless(taps == 4, f"{taps} taps")


def _other_vision_kernels(config: "VllmConfig") -> str:
    vision, graphs = config.model_config.multimodal_config, config.compilation_config
    backend = vision and vision.mm_encoder_attn_backend
    flags = _flags(
        mm_encoder_attn_backend=backend and backend.name != "TORCH_SDPA",
        mm_encoder_attn_dtype=vision and vision.mm_encoder_attn_dtype,
    )
    keys = ("compile_mm_encoder", "cudagraph_mm_encoder")
    return _join([flags, *(getattr(graphs, key) and key for key in keys)])


def _other_dtype(model: "ModelConfig") -> str:
    name = str(model.dtype).removeprefix("torch.")
    return _unless(name in DTYPES, name)


def _other_heads(model: "ModelConfig") -> str:
    size = model.get_head_size()
    group = model.hf_text_config.num_attention_heads // model.get_total_num_kv_heads()
    return _unless(size in HEAD_SIZES, f"head size {size}") or _unless(
        group <= MAX_HEADS_PER_KV_HEAD, f"{group} query heads for each KV head"
    )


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


def _other_cache_dtype(config: "VllmConfig") -> str:
    spec = config.speculative_config
    plain = (None, "auto", str(config.model_config.dtype).removeprefix("torch."))
    given = (config.cache_config.cache_dtype, spec.kv_cache_dtype if spec else None)
    return _join(name for name in given if name not in plain)


def _other_method(config: "VllmConfig") -> str:
    spec = config.speculative_config
    return "" if spec is None else _unless(spec.method in SPECULATIVE_METHODS, spec.method)


def _several_mtp_layers(config: "VllmConfig") -> str:
    spec = config.speculative_config
    return f"{spec.num_mtp_modules()} layers" if spec and spec.use_multi_module_mtp() else ""


def _split_by(*kinds: str) -> Callable[["VllmConfig"], str]:
    sizes = [f"{kind}_parallel_size" for kind in kinds]
    return lambda c: _flags(**{size: getattr(c.parallel_config, size) > 1 for size in sizes})


def _other_exchanges(config: "VllmConfig") -> str:
    parallel = config.parallel_config
    return _flags(
        all2all_backend=parallel.all2all_backend != "allgather_reducescatter",
        enable_batch_sharded_sampling=parallel.enable_batch_sharded_sampling,
        enable_dbo=parallel.enable_dbo,
        ubatch_size=parallel.ubatch_size > 1,
        enable_fault_tolerance=parallel.enable_fault_tolerance,
    )


def _other_attention(config: "VllmConfig") -> str:
    spec = config.speculative_config
    chosen = (config.attention_config.backend, spec.attention_backend if spec else None)
    return _join(backend and backend.name for backend in chosen)


def _batch_invariant() -> str:
    return _unless(os.getenv("VLLM_BATCH_INVARIANT", "0") == "0", "VLLM_BATCH_INVARIANT")


def _blocks_capture() -> str:
    settings = (("TASK_QUEUE_ENABLE", "2"), ("ASCEND_LAUNCH_BLOCKING", "1"))
    return _join(os.getenv(name) == value and f"{name}={value}" for name, value in settings)


_DENSE = "Serve a Llama, Qwen2, Qwen3, Qwen3-MoE or MiMo text model, or Qwen3.5."
_DROP = "Leave it out."
_OTHER_SPLIT = "Use --tensor-parallel-size or --data-parallel-size."
_BATCH_INVARIANCE = Refusal("batch invariance", lambda _: _batch_invariant(), "Unset it.")
_LAUNCH_MODE = Refusal(
    "graphs with this launch mode",
    lambda c: _blocks_capture() if c.compilation_config.cudagraph_mode else "",
    "Unset it, or pass --enforce-eager.",
)

# The first match is reported, so a general cause comes before its consequences.
REFUSALS = (
    Refusal(
        "hybrid and recurrent models other than Qwen3.5",
        _unless_qwen3_5(lambda m: m.is_hybrid or m.is_attention_free),
        _DENSE,
    ),
    Refusal(
        "latent attention", _in_models(lambda m: m.is_deepseek_mla and m.architectures[0]), _DENSE
    ),
    Refusal(
        "multimodal models other than Qwen3.5",
        _unless_qwen3_5(lambda m: m.is_multimodal_model),
        _DENSE,
    ),
    Refusal(
        "pooling",
        _in_models(lambda m: m.runner_type == "pooling" and m.architectures[0]),
        "Serve a model that generates text, without --runner pooling or --convert.",
    ),
    Refusal(
        "this model family",
        _in_models(_other_family),
        f"{_DENSE} A draft head must be Llama-shaped EAGLE or EAGLE-3, Qwen3 EAGLE-3, or the "
        "model's own MTP head.",
    ),
    Refusal(
        "quantisation",
        lambda c: (
            _in_models(weight_limits.other_quantisation)(c)
            or _speculative_keys("draft_lm_head_quantization")(c)
        ),
        "Use bfloat16 or float16 weights, or a compressed-tensors checkpoint with symmetric int8 "
        "weights and activations.",
    ),
    Refusal(
        "so many experts",
        _in_models(weight_limits.too_many_experts),
        f"Use a model with at most {weight_limits.MAX_EXPERTS}.",
    ),
    Refusal(
        "int8 or expert layers this wide",
        lambda c: weight_limits.too_many_inputs(c.model_config, c.parallel_config),
        f"Raise --tensor-parallel-size until a rank has at most {weight_limits.MAX_SIDE} inputs.",
    ),
    Refusal(
        "experts through Transformers",
        _in_models(lambda m: m.is_moe and m.using_transformers_backend() and m.architectures[0]),
        "Leave out --model-impl transformers.",
    ),
    Refusal(
        "other kernels or balancing for experts",
        lambda c: _flags(
            moe_backend=c.kernel_config.moe_backend != "auto",
            enable_eplb=c.parallel_config.enable_eplb,
        ),
        _DROP,
    ),
    Refusal("this dtype", _in_models(_other_dtype), "Pass --dtype bfloat16 or --dtype float16."),
    Refusal(
        "this attention shape",
        _in_models(_other_heads),
        f"Use a model with head size 64, 128 or 256 and at most {MAX_HEADS_PER_KV_HEAD} query "
        "heads for each KV head.",
    ),
    Refusal(
        "windows in only some layers of vLLM's Qwen3",
        _in_models(_ignored_windows),
        "Pass --model-impl transformers.",
    ),
    Refusal("a quantised or converted KV cache", _other_cache_dtype, "Pass --kv-cache-dtype auto."),
    Refusal(
        "this block size",
        _other_block_size,
        f"Pass --block-size {BLOCK_SIZE}, or leave it out.",
    ),
    Refusal("other kernels for recurrent layers", _other_recurrent_kernels, _DROP),
    Refusal("this convolution", _in_models(_other_convolution), "Use a model with 4 taps."),
    Refusal("other kernels or graphs for the vision tower", _other_vision_kernels, _DROP),
    Refusal(
        "this context length",
        lambda c: _unless(
            c.model_config.max_model_len <= MAX_MODEL_LEN, c.model_config.max_model_len
        ),
        f"Pass --max-model-len {MAX_MODEL_LEN} or less.",
    ),
    Refusal(
        "this batch size",
        lambda c: _unless(
            c.scheduler_config.max_num_seqs <= MAX_NUM_SEQS, c.scheduler_config.max_num_seqs
        ),
        f"Pass --max-num-seqs {MAX_NUM_SEQS} or less.",
    ),
    Refusal("this speculative method", _other_method, "Use eagle, eagle3 or mtp."),
    Refusal(
        "adaptive verification",
        _speculative_keys("enable_adaptive_verification"),
        "Take it out of --speculative-config.",
    ),
    Refusal(
        "an MTP head with a layer for each draft step",
        _several_mtp_layers,
        "Set num_speculative_tokens to 1.",
    ),
    Refusal("pipeline parallelism", _split_by("pipeline"), _OTHER_SPLIT),
    Refusal("context parallelism", _split_by("prefill_context", "decode_context"), _OTHER_SPLIT),
    Refusal("other exchanges between ranks", _other_exchanges, _DROP),
    Refusal(
        "more ranks than devices",
        lambda c: ranks.missing_devices(c.parallel_config),
        "Name more in ASCEND_RT_VISIBLE_DEVICES, or lower --tensor-parallel-size or "
        "--data-parallel-size.",
    ),
    Refusal(
        "LoRA", lambda c: _flags(enable_lora=c.lora_config), "Merge the adapter into the weights."
    ),
    Refusal(
        "sleep mode",
        lambda c: _flags(
            enable_sleep_mode=c.model_config.enable_sleep_mode,
            enable_cumem_allocator=c.model_config.enable_cumem_allocator,
        ),
        _DROP,
    ),
    Refusal(
        "connectors",
        lambda c: _flags(
            kv_transfer_config=c.kv_transfer_config,
            kv_offloading_size=c.cache_config.kv_offloading_size,
            ec_transfer_config=c.ec_transfer_config,
            weight_transfer_config=c.weight_transfer_config,
        ),
        _DROP,
    ),
    Refusal(
        "weight offloading",
        lambda c: _flags(
            cpu_offload_gb=c.offload_config.uva.cpu_offload_gb,
            offload_group_size=c.offload_config.prefetch.offload_group_size,
        ),
        _DROP,
    ),
    Refusal("another attention backend", _other_attention, _DROP),
    Refusal(
        "torch.compile",
        lambda c: _unless(
            not c.compilation_config.mode, f"compilation mode {c.compilation_config.mode}"
        ),
        "Leave `mode` out of --compilation-config: graphs do not need it.",
    ),
    _BATCH_INVARIANCE,
    Refusal(
        "float64 sampling", lambda c: _flags(use_fp64_gumbel=c.model_config.use_fp64_gumbel), _DROP
    ),
    Refusal("watermarking", lambda c: _flags(watermark_config=c.watermark_config), _DROP),
    Refusal(
        "vLLM's profilers", lambda c: _flags(profiler_config=c.profiler_config.profiler), _DROP
    ),
    _LAUNCH_MODE,
)


def check_supported(config: "VllmConfig") -> None:
    for refusal in REFUSALS:
        if found := refusal.find(config):
            raise AccelError(refusal.message(found))


def refused_variables() -> list[str]:
    """The refusals that the environment alone would bring on a default command line."""
    found = ((_BATCH_INVARIANCE, _batch_invariant()), (_LAUNCH_MODE, _blocks_capture()))
    return [refusal.message(variables) for refusal, variables in found if variables]
