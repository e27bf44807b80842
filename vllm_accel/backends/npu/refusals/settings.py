"""The flags and variables that the NPU cannot honour."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_accel.backends.npu import ranks, weight_limits
from vllm_accel.backends.npu.refusals.base import (
    DROP,
    SPECULATIVE_METHODS,
    Refusal,
    flags,
    join,
    speculative_keys,
    unless,
)
from vllm_accel.config.lookup import LOOKUP

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BLOCK_SIZE = 128
# Limits from the page of `npu_fused_infer_attention_score`.
MAX_MODEL_LEN = 262_144
MAX_NUM_SEQS = 4096


def _variables(**refused: str) -> str:
    """Those of these environment variables that have the refused value."""
    return join(os.getenv(name) == value and f"{name}={value}" for name, value in refused.items())


def _other_block_size(config: "VllmConfig") -> str:
    """A hybrid's blocks grow until one holds a recurrent state. Attention splits them again."""
    size = config.cache_config.block_size
    return unless(
        size % BLOCK_SIZE == 0 if config.model_config.is_hybrid else size == BLOCK_SIZE, size
    )


def _other_recurrent_kernels(config: "VllmConfig") -> str:
    if not config.model_config.is_hybrid:
        return ""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    given = flags(
        gdn_prefill_backend=extra.get("gdn_prefill_backend", "auto") not in ("auto", "triton"),
        use_replayssm=config.cache_config.use_replayssm,
    )
    return join([given, _variables(VLLM_SSM_CONV_STATE_LAYOUT="DS", VLLM_GDN_DECODE_KERNEL="cuda")])


def _other_vision_kernels(config: "VllmConfig") -> str:
    vision, graphs = config.model_config.multimodal_config, config.compilation_config
    backend = vision and vision.mm_encoder_attn_backend
    given = flags(
        mm_encoder_attn_backend=backend and backend.name != "TORCH_SDPA",
        mm_encoder_attn_dtype=vision and vision.mm_encoder_attn_dtype,
    )
    keys = ("compile_mm_encoder", "cudagraph_mm_encoder")
    return join([given, *(getattr(graphs, key) and key for key in keys)])


def _other_cache_dtype(config: "VllmConfig") -> str:
    spec = config.speculative_config
    plain = (None, "auto", str(config.model_config.dtype).removeprefix("torch."))
    given = (config.cache_config.cache_dtype, spec.kv_cache_dtype if spec else None)
    return join(name for name in given if name not in plain)


def _other_method(config: "VllmConfig") -> str:
    spec = config.speculative_config
    method = spec and (spec.custom_method or spec.method)
    return unless(method in (None, LOOKUP, *SPECULATIVE_METHODS), method)


def _other_block_drafter(config: "VllmConfig") -> str:
    spec = config.speculative_config
    if spec is None or spec.method not in ("dflash", "dspark"):
        return ""
    from vllm.model_executor.models.qwen3_dflash import _resolve_layer_attention

    draft = spec.draft_model_config
    if draft.architecture not in ("DFlashDraftModel", "Qwen3DSparkModel"):
        return str(draft.architecture)
    layers = range(draft.hf_config.num_hidden_layers)
    kinds = (_resolve_layer_attention(draft.hf_config, layer) for layer in layers)
    return join(window and not causal and "a two-way window" for window, causal in kinds)


def _several_mtp_layers(config: "VllmConfig") -> str:
    spec = config.speculative_config
    return f"{spec.num_mtp_modules()} layers" if spec and spec.use_multi_module_mtp() else ""


def _split_by(*kinds: str) -> Callable[["VllmConfig"], str]:
    sizes = [f"{kind}_parallel_size" for kind in kinds]
    return lambda c: flags(**{size: getattr(c.parallel_config, size) > 1 for size in sizes})


def _other_exchanges(config: "VllmConfig") -> str:
    parallel = config.parallel_config
    return flags(
        all2all_backend=parallel.all2all_backend != "allgather_reducescatter",
        enable_batch_sharded_sampling=parallel.enable_batch_sharded_sampling,
        enable_dbo=parallel.enable_dbo,
        ubatch_size=parallel.ubatch_size > 1,
        enable_fault_tolerance=parallel.enable_fault_tolerance,
    )


def _other_attention(config: "VllmConfig") -> str:
    spec = config.speculative_config
    chosen = (config.attention_config.backend, spec.attention_backend if spec else None)
    return join(backend and backend.name for backend in chosen)


def _other_lora(config: "VllmConfig") -> str:
    if (lora := config.lora_config) is None:
        return ""
    experts = config.model_config.is_moe and "--enable-lora with a mixture of experts"
    return join([experts, flags(enable_tower_connector_lora=lora.enable_tower_connector_lora)])


def _other_profiling(config: "VllmConfig") -> str:
    settings = config.profiler_config
    if settings.profiler != "torch":
        return join([settings.profiler and f"profiler {settings.profiler}"])
    activities = settings.torch_profiler_activities or ()
    return join(
        [
            *(f"activity {name}" for name in activities if name not in ("CPU", "PrivateUse1")),
            "://" in settings.torch_profiler_dir and settings.torch_profiler_dir,
            settings.capture_torch_profiler and "capture_torch_profiler",
        ]
    )


def _batch_invariant() -> str:
    return unless(os.getenv("VLLM_BATCH_INVARIANT", "0") == "0", "VLLM_BATCH_INVARIANT")


def _blocks_capture() -> str:
    return _variables(TASK_QUEUE_ENABLE="2", ASCEND_LAUNCH_BLOCKING="1")


_OTHER_SPLIT = "Use --tensor-parallel-size or --data-parallel-size."
_BATCH_INVARIANCE = Refusal("batch invariance", lambda _: _batch_invariant(), "Unset it.")
_LAUNCH_MODE = Refusal(
    "graphs with this launch mode",
    lambda c: _blocks_capture() if c.compilation_config.cudagraph_mode else "",
    "Unset it, or pass --enforce-eager.",
)

REFUSALS = (
    Refusal("a quantised or converted KV cache", _other_cache_dtype, "Pass --kv-cache-dtype auto."),
    Refusal(
        "this block size",
        _other_block_size,
        f"Pass --block-size {BLOCK_SIZE}, or leave it out.",
    ),
    Refusal("other kernels for recurrent layers", _other_recurrent_kernels, DROP),
    Refusal("other kernels or graphs for the vision tower", _other_vision_kernels, DROP),
    Refusal(
        "this context length",
        lambda c: unless(
            c.model_config.max_model_len <= MAX_MODEL_LEN, c.model_config.max_model_len
        ),
        f"Pass --max-model-len {MAX_MODEL_LEN} or less.",
    ),
    Refusal(
        "this batch size",
        lambda c: unless(
            c.scheduler_config.max_num_seqs <= MAX_NUM_SEQS, c.scheduler_config.max_num_seqs
        ),
        f"Pass --max-num-seqs {MAX_NUM_SEQS} or less.",
    ),
    Refusal(
        "this speculative method",
        _other_method,
        f"Use auto, {', '.join(SPECULATIVE_METHODS)} or lookup.",
    ),
    Refusal(
        "this block drafter",
        _other_block_drafter,
        "Use a DFlash or DSpark drafter with Qwen3's layers, whose windowed layers are causal.",
    ),
    Refusal(
        "adaptive verification",
        speculative_keys("enable_adaptive_verification"),
        "Take it out of --speculative-config.",
    ),
    Refusal(
        "an MTP drafter with a layer for each draft step",
        _several_mtp_layers,
        "Set num_speculative_tokens to 1.",
    ),
    Refusal("pipeline parallelism", _split_by("pipeline"), _OTHER_SPLIT),
    Refusal("context parallelism", _split_by("prefill_context", "decode_context"), _OTHER_SPLIT),
    Refusal("other exchanges between ranks", _other_exchanges, DROP),
    Refusal(
        "more ranks than devices",
        lambda c: ranks.missing_devices(c.parallel_config),
        "Name more in ASCEND_RT_VISIBLE_DEVICES, or lower --tensor-parallel-size or "
        "--data-parallel-size.",
    ),
    Refusal(
        "LoRA on experts or vision towers",
        _other_lora,
        "Merge the adapter into the weights.",
    ),
    Refusal(
        "LoRA on a rotated or smoothed checkpoint",
        weight_limits.adapters_miss_changed_inputs,
        "Merge the adapter into the weights before quantising, or serve the 16-bit model.",
    ),
    Refusal(
        "sleep mode",
        lambda c: flags(
            enable_sleep_mode=c.model_config.enable_sleep_mode,
            enable_cumem_allocator=c.model_config.enable_cumem_allocator,
        ),
        DROP,
    ),
    Refusal(
        "weight offloading",
        lambda c: flags(
            cpu_offload_gb=c.offload_config.uva.cpu_offload_gb,
            offload_group_size=c.offload_config.prefetch.offload_group_size,
        ),
        DROP,
    ),
    Refusal("another attention backend", _other_attention, DROP),
    Refusal(
        "torch.compile",
        lambda c: unless(
            not c.compilation_config.mode, f"compilation mode {c.compilation_config.mode}"
        ),
        "Leave `mode` out of --compilation-config: graphs do not need it.",
    ),
    _BATCH_INVARIANCE,
    Refusal(
        "float64 sampling", lambda c: flags(use_fp64_gumbel=c.model_config.use_fp64_gumbel), DROP
    ),
    Refusal("watermarking", lambda c: flags(watermark_config=c.watermark_config), DROP),
    Refusal(
        "these profiler settings",
        _other_profiling,
        'In --profiler-config, give "profiler": "torch" and a local "torch_profiler_dir".',
    ),
    _LAUNCH_MODE,
)


def refused_variables() -> list[str]:
    """The refusals that the environment alone would bring on a default command line."""
    found = ((_BATCH_INVARIANCE, _batch_invariant()), (_LAUNCH_MODE, _blocks_capture()))
    return [refusal.message(variables) for refusal, variables in found if variables]
