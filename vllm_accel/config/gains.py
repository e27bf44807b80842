"""Which feature of an engine rules out which of our gains, why, and what to change.

The configuration, the worker and `doctor` all read this table. Where several features rule out a
gain, the first is the one to name.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Flag, auto
from typing import Any

from vllm import envs
from vllm.config import CacheConfig, ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_accel.config.capacity import has_delta_net
from vllm_accel.config.drafter_checks import layout_of
from vllm_accel.config.drafter_kinds import DrafterKind, kind_of
from vllm_accel.config.lookup import LOOKUP
from vllm_accel.config.options import SpeculationOptions


class Gain(Flag):
    FAST_PATH = auto()
    FUSED_PASS = auto()
    TREES = auto()
    LEAN_DRAFTER = auto()
    LOOKUP = auto()
    SUCCESSORS = auto()
    AUTO_DEPTH = auto()
    MIXED_FULL_GRAPHS = auto()
    WARM_UP = auto()
    REPLAYSSM = auto()  # by default; vLLM judges --use-replayssm
    DEFAULT_DRAFTER = auto()
    DEFAULT_LEAN_DRAFTER = auto()  # with a fixed method


# Only the fast path lays out trees.
_ROUNDS = Gain.FAST_PATH | Gain.TREES
# The table of successors is built from steps like the warm-up's.
_MADE_UP_STEPS = Gain.WARM_UP | Gain.SUCCESSORS
# The loaders that find a bundled drafter's tensors among the target's.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "dummy")
# vLLM's limits for ReplaySSM.
_MAX_REPLAYED_DRAFTS, _MAX_RING = 7, 32


@dataclass(frozen=True)
class Settings:
    """An engine's settings. The drafter and its depth are chosen before there is a `VllmConfig`,
    so `engine` and `cache` may be the `EngineArgs`, whose fields have the same names.
    """

    model: ModelConfig
    parallel: ParallelConfig
    engine: VllmConfig | EngineArgs
    cache: CacheConfig | EngineArgs
    speculation: Mapping[str, Any]  # empty without a drafter

    @classmethod
    def of(cls, config: VllmConfig) -> "Settings":
        speculation = vars(config.speculative_config) if config.speculative_config else {}
        return cls(
            config.model_config, config.parallel_config, config, config.cache_config, speculation
        )

    @classmethod
    def of_arguments(
        cls,
        args: EngineArgs,
        model: ModelConfig,
        parallel: ParallelConfig,
        speculation: Mapping[str, Any],
    ) -> "Settings":
        """Enough to judge `DEFAULT_DRAFTER`, `AUTO_DEPTH` and `REPLAYSSM`, and no other gain."""
        return cls(model, parallel, args, args, speculation)


@dataclass(frozen=True)
class Feature:
    name: str  # It is also the fallback reason in the metrics.
    rules_out: Gain
    reason: str
    cure: str
    # None if only the worker can tell, at start-up (worker/v2/features.py).
    in_use: Callable[[Settings], object] | None = None

    def named(self, name: str) -> "Feature":
        """The same feature, with the class or backend that the worker found."""
        return replace(self, name=name)


FEATURES: list[Feature] = []


def obstacles(gain: Gain, settings: Settings) -> list[Feature]:
    """The features of these settings that rule out `gain`. Start-up may find more."""
    return [
        feature
        for feature in FEATURES
        if gain in feature.rules_out and feature.in_use and feature.in_use(settings)
    ]


def first_obstacle(gain: Gain, settings: Settings) -> Feature | None:
    return next(iter(obstacles(gain, settings)), None)


def _feature(
    name: str,
    rules_out: Gain,
    reason: str,
    cure: str,
    in_use: Callable[[Settings], object] | None = None,
) -> Feature:
    FEATURES.append(Feature(name, rules_out, reason, cure, in_use))
    return FEATURES[-1]


def _in_arguments(test: Callable[[EngineArgs], object]) -> Callable[[Settings], object]:
    return lambda s: isinstance(s.engine, EngineArgs) and test(s.engine)


def _in_config(test: Callable[[VllmConfig], object]) -> Callable[[Settings], object]:
    return lambda s: isinstance(s.engine, VllmConfig) and test(s.engine)


def _has_lora(s: Settings) -> object:
    return s.engine.enable_lora if isinstance(s.engine, EngineArgs) else s.engine.lora_config


def _has_external_launcher(s: Settings) -> bool:
    return s.parallel.distributed_executor_backend == "external_launcher"


def _has_data_parallel_ranks(s: Settings) -> bool:
    """A dense model's replicas are engines of their own, unless a launcher joins them."""
    return s.parallel.data_parallel_size > 1 and (s.model.is_moe or _has_external_launcher(s))


def _can_vote(parallel: ParallelConfig) -> bool:
    """For `scheduling.ranks.DepthAgreement`."""
    return envs.VLLM_ENABLE_V1_MULTIPROCESSING and not (
        parallel.enable_elastic_ep
        or parallel.enable_fault_tolerance
        or parallel.use_ubatching
        or parallel.pipeline_parallel_size > 1
    )


def _has_recurrent_layers(s: Settings) -> bool:
    return s.model.is_hybrid or s.model.is_attention_free


def _has_qwen3_5_layers(model: ModelConfig) -> bool:
    text = model.hf_text_config
    return (
        model.supports_replayssm
        and text.model_type.startswith("qwen3_5")
        and not getattr(text, "linear_allow_neg_eigval", False)
        and text.linear_key_head_dim.bit_count() == text.linear_value_head_dim.bit_count() == 1
    )


def _has_other_recurrent_kernels(s: Settings) -> bool:
    backend, rounds = (
        s.engine.mamba_config.backend,
        s.engine.mamba_config.enable_stochastic_rounding,
    )
    if isinstance(args := s.engine, EngineArgs):
        backend, rounds = args.mamba_backend, rounds or args.enable_mamba_cache_stochastic_rounding
    is_triton = getattr(backend, "name", str(backend)).upper() == "TRITON"
    return rounds or not is_triton or os.getenv("VLLM_GDN_DECODE_KERNEL", "").lower() == "cuda"


def has_our_speculator(speculation: SpeculativeConfig) -> bool:
    return kind_of(speculation) is not None or speculation.custom_method == LOOKUP


def _in_kind(test: Callable[[DrafterKind], object]) -> Callable[[Settings], object]:
    def in_use(config: VllmConfig) -> object:
        kind = config.speculative_config and kind_of(config.speculative_config)
        return kind and test(kind)

    return _in_config(in_use)


def has_own_block_class(speculation: SpeculativeConfig | None) -> bool:
    if speculation is None or not speculation.speculator_config.parallel_drafting:
        return False
    return layout_of(speculation) is None


def _with_fixed_drafter(test: Callable[[VllmConfig], object]) -> Callable[[Settings], object]:
    def in_use(config: VllmConfig) -> object:
        is_fixed = config.speculative_config and not SpeculationOptions.of(config).auto_method
        return is_fixed and test(config)

    return _in_config(in_use)


def _offloads_weights(config: VllmConfig) -> bool:
    offload = config.offload_config
    asked = offload.prefetch.offload_group_size > 0 or offload.uva.cpu_offload_gb > 0
    return asked or offload.offload_backend != "auto"


def _gives_sizes_in_tokens(args: EngineArgs) -> bool:
    return any(
        given.cudagraph_capture_sizes or given.max_cudagraph_capture_size
        for given in (args, args.compilation_config)
    )


def _gives_sizes_on_a_limited_device(args: EngineArgs) -> object:
    graphs = args.compilation_config
    sizes = graphs.decode_cudagraph_capture_request_sizes
    sizes = sizes or graphs.prefill_cudagraph_capture_token_sizes
    return sizes and current_platform.limits_graphs()


def can_match(config: VllmConfig) -> bool:
    """Whether drafts may be verified by comparing them with the target's own draws."""
    speculation = config.speculative_config
    return (
        speculation is not None
        and speculation.draft_sample_method == "greedy"
        and speculation.rejection_sample_method in ("standard", "synthetic")
        and config.watermark_config is None
        and not config.model_config.enable_trace_replay
    )


_HOST_WORK = "it does work on the host in every step"
_UNTRIED = "they have not been tried together"
_NO_DRAFTER = "vLLM runs no drafter with it"
_OTHER_MODEL = "Only another model avoids it."
OTHER_BACKEND = "Choose another --attention-backend, or attention_backend in --speculative-config."
ALLOW_GRAPHS = (
    "Remove --enforce-eager, enforce_eager in --speculative-config and cudagraph_mode in "
    "--compilation-config. If none is set, choose another attention backend."
)

GRAPHS_OFF = _feature(
    "graphs are off",
    _ROUNDS | Gain.FUSED_PASS | Gain.MIXED_FULL_GRAPHS,
    "it runs only inside graphs",
    ALLOW_GRAPHS,
)
_feature(
    "pooling model",
    _ROUNDS | Gain.FUSED_PASS | Gain.MIXED_FULL_GRAPHS | _MADE_UP_STEPS,
    "it generates no tokens",
    _OTHER_MODEL,
    lambda s: s.model.runner_type == "pooling",
)

# Several devices.
_feature(
    "pipeline parallelism",
    _ROUNDS | _MADE_UP_STEPS | Gain.REPLAYSSM | Gain.DEFAULT_DRAFTER,
    "each stage has only a part of the model",
    "Use --tensor-parallel-size in place of --pipeline-parallel-size.",
    lambda s: s.parallel.pipeline_parallel_size > 1,
)
_feature(
    "context parallelism",
    _ROUNDS | Gain.SUCCESSORS | Gain.DEFAULT_DRAFTER,
    _HOST_WORK,
    "Remove --decode-context-parallel-size and --prefill-context-parallel-size.",
    lambda s: (
        s.parallel.decode_context_parallel_size > 1 or s.parallel.prefill_context_parallel_size > 1
    ),
)
_feature(
    "LoRA with data parallelism",
    _ROUNDS,
    _HOST_WORK,
    "Remove --enable-lora or --data-parallel-size.",
    lambda s: _has_lora(s) and s.parallel.data_parallel_size > 1 and s.model.is_moe,
)
_feature(
    "several groups of ranks under an external launcher",
    Gain.AUTO_DEPTH,
    "they step together, and only tensor-parallel ranks share a choice",
    "Let vLLM start the ranks: remove --distributed-executor-backend.",
    lambda s: (
        _has_external_launcher(s)
        and (s.parallel.world_size > s.parallel.tensor_parallel_size or _has_data_parallel_ranks(s))
    ),
)
_feature(
    "data-parallel ranks that cannot vote",
    Gain.AUTO_DEPTH,
    "an MoE model's ranks must be a fixed set of processes that take one pass a step",
    "Remove --enable-elastic-ep, --enable-fault-tolerance, --enable-dbo, "
    "--pipeline-parallel-size and VLLM_ENABLE_V1_MULTIPROCESSING=0.",
    lambda s: _has_data_parallel_ranks(s) and not _can_vote(s.parallel),
)
_feature(
    "data parallelism",
    Gain.FUSED_PASS | Gain.TREES | Gain.SUCCESSORS | Gain.MIXED_FULL_GRAPHS | Gain.DEFAULT_DRAFTER,
    "the ranks of an MoE model step together",
    "Use --tensor-parallel-size in place of --data-parallel-size.",
    _has_data_parallel_ranks,
)
_feature(
    "several devices",
    Gain.FUSED_PASS | Gain.MIXED_FULL_GRAPHS,
    "it has no place for a collective",
    "Serve on one device, or as replicas with --data-parallel-size.",
    lambda s: s.parallel.world_size > 1,
)
_feature(
    "an external launcher",
    Gain.DEFAULT_DRAFTER,
    _UNTRIED,
    "Remove --distributed-executor-backend.",
    _has_external_launcher,
)
_feature(
    "expert load balancing",
    _ROUNDS | Gain.DEFAULT_DRAFTER,
    _HOST_WORK,
    "Remove --enable-eplb and --enable-elastic-ep.",
    lambda s: s.parallel.enable_eplb or s.parallel.enable_elastic_ep,
)
_feature(
    "micro-batching",
    _ROUNDS | Gain.DEFAULT_DRAFTER,
    _HOST_WORK,
    "Remove --enable-dbo and --ubatch-size.",
    lambda s: s.parallel.use_ubatching,
)
_feature(
    "batch-sharded sampling",
    _ROUNDS | Gain.DEFAULT_DRAFTER,
    _HOST_WORK,
    "Remove --enable-batch-sharded-sampling.",
    lambda s: s.parallel.enable_batch_sharded_sampling,
)
EXPERT_FAULTS = _feature(
    "expert fault detection",
    _ROUNDS,
    _HOST_WORK,
    "Choose an --all2all-backend without fault tolerance.",
)

# Serving features.
_feature(
    "LoRA",
    Gain.FUSED_PASS | Gain.TREES | Gain.MIXED_FULL_GRAPHS | Gain.DEFAULT_DRAFTER,
    "adapters are applied only by vLLM's layers, to chains",
    "Merge the adapter into the weights, and remove --enable-lora.",
    _has_lora,
)
_feature(
    "a KV connector",
    Gain.TREES | Gain.MIXED_FULL_GRAPHS | Gain.DEFAULT_DRAFTER,
    "it reads the cache between a pass's layers",
    "Remove --kv-transfer-config and --kv-offloading-size.",
    lambda s: s.engine.kv_transfer_config or s.cache.kv_offloading_size,
)
_feature(
    "encoder cache connector",
    _ROUNDS | Gain.DEFAULT_DRAFTER,
    _HOST_WORK,
    "Remove --ec-transfer-config.",
    lambda s: s.engine.ec_transfer_config,
)
_feature(
    "auxiliary outputs",
    _ROUNDS | Gain.FUSED_PASS | Gain.DEFAULT_DRAFTER,
    _HOST_WORK,
    "Remove --enable-return-routed-experts.",
    lambda s: s.engine.aux_output_config.enabled,
)
_feature(
    "KV-sharing fast prefill",
    _ROUNDS | Gain.SUCCESSORS | Gain.MIXED_FULL_GRAPHS | Gain.DEFAULT_DRAFTER,
    _HOST_WORK,
    "Remove --kv-sharing-fast-prefill.",
    lambda s: s.cache.kv_sharing_fast_prefill,
)
_feature(
    "ReplaySSM for layers other than Gated DeltaNet",
    _ROUNDS,
    _HOST_WORK,
    "Remove --use-replayssm.",
    lambda s: s.cache.use_replayssm and not has_delta_net(s.model),
)
_feature(
    "offloaded weights",
    Gain.FUSED_PASS,
    "its kernels read the weights on the device",
    "Remove --cpu-offload-gb and --offload-group-size.",
    _in_config(_offloads_weights),
)
_feature(
    "VLLM_BATCH_INVARIANT",
    Gain.FUSED_PASS | Gain.DEFAULT_DRAFTER | Gain.DEFAULT_LEAN_DRAFTER,
    "the rounding would follow the batch's shape",
    "Unset VLLM_BATCH_INVARIANT.",
    lambda _: envs.VLLM_BATCH_INVARIANT,
)
_feature(
    "prompt embeddings",
    Gain.MIXED_FULL_GRAPHS | Gain.DEFAULT_DRAFTER,
    "a drafter needs the prompt's token ids",
    "Remove --enable-prompt-embeds.",
    lambda s: s.model.enable_prompt_embeds,
)

# Sampling.
_feature(
    "watermarking",
    _ROUNDS | _MADE_UP_STEPS | Gain.DEFAULT_DRAFTER,
    "it has a sampler of its own",
    "Remove --watermark-config.",
    lambda s: s.engine.watermark_config,
)
_feature(
    "trace replay",
    Gain.TREES | Gain.DEFAULT_DRAFTER,
    _NO_DRAFTER,
    "Remove --enable-trace-replay.",
    lambda s: s.model.enable_trace_replay,
)
_feature(
    "sampling masks",
    Gain.TREES | _MADE_UP_STEPS | Gain.DEFAULT_DRAFTER,
    "only vLLM's sampler makes them",
    "Remove --return-sampling-mask.",
    lambda s: s.model.return_sampling_mask,
)
_feature(
    "custom logits processors",
    Gain.TREES | Gain.DEFAULT_DRAFTER,
    "only vLLM's sampler runs them",
    "Remove --logits-processors.",
    lambda s: s.model.logits_processors,
)
_feature(
    "NaN counting",
    Gain.TREES,
    "only vLLM's sampler counts them",
    "Unset VLLM_COMPUTE_NANS_IN_LOGITS.",
    lambda _: envs.VLLM_COMPUTE_NANS_IN_LOGITS,
)

# The model.
_feature(
    "per-request attention masks",
    _ROUNDS,
    _HOST_WORK,
    "For a multimodal model, serve text alone with --language-model-only.",
    lambda s: s.model.is_mm_prefix_lm or s.model.rswa_window is not None,
)
MODEL_STATE = _feature(
    "a model with its own input preparation",
    _ROUNDS | Gain.MIXED_FULL_GRAPHS | _MADE_UP_STEPS,
    _HOST_WORK,
    _OTHER_MODEL,
)
OWN_SAMPLER = _feature(
    "a model with its own sampler",
    _ROUNDS | _MADE_UP_STEPS,
    "the verify graphs follow vLLM's standard sampler",
    _OTHER_MODEL,
)
_feature(
    "recurrent layers",
    Gain.TREES | Gain.MIXED_FULL_GRAPHS,
    "their state follows one sequence of tokens",
    _OTHER_MODEL,
    _has_recurrent_layers,
)
_feature(
    "recurrent layers other than Gated DeltaNet",
    Gain.AUTO_DEPTH,
    "vLLM captures them at one depth only",
    _OTHER_MODEL,
    lambda s: _has_recurrent_layers(s) and not has_delta_net(s.model),
)
_feature("experts", Gain.MIXED_FULL_GRAPHS, _UNTRIED, _OTHER_MODEL, lambda s: s.model.is_moe)
_feature(
    "a multimodal model",
    Gain.MIXED_FULL_GRAPHS,
    "a full graph would keep one prompt's image inputs",
    _OTHER_MODEL,
    lambda s: s.model.is_multimodal_model,
)

# Speculation.
_feature(
    "no speculation",
    Gain.TREES
    | Gain.LEAN_DRAFTER
    | Gain.LOOKUP
    | Gain.SUCCESSORS
    | Gain.AUTO_DEPTH
    | Gain.MIXED_FULL_GRAPHS
    | Gain.REPLAYSSM,
    "it serves a drafter",
    """Add --speculative-config '{"method": "auto"}'.""",
    lambda s: not s.speculation,
)
_feature(
    "adaptive verification",
    _ROUNDS | Gain.MIXED_FULL_GRAPHS | _MADE_UP_STEPS,
    "it trims each request's drafts on the device",
    "Remove enable_adaptive_verification from --speculative-config.",
    lambda s: s.speculation.get("enable_adaptive_verification"),
)
_feature(
    "prefill_skip_draft_verification",
    _ROUNDS | Gain.AUTO_DEPTH | Gain.REPLAYSSM,
    "such an engine verifies no drafts",
    "Remove prefill_skip_draft_verification from --speculative-config.",
    lambda s: s.speculation.get("prefill_skip_draft_verification"),
)
_feature(
    "prefill_context_kv_only",
    Gain.TREES | Gain.LEAN_DRAFTER,
    "such an engine drafts nothing",
    "Remove prefill_context_kv_only from --speculative-config.",
    lambda s: s.speculation.get("prefill_context_kv_only"),
)
NO_DECODE_GRAPHS = _feature(
    "no full decode graphs for the target",
    _ROUNDS | Gain.FUSED_PASS | Gain.MIXED_FULL_GRAPHS,
    "it replays those graphs",
    ALLOW_GRAPHS,
    _in_config(lambda c: not c.compilation_config.cudagraph_mode.has_full_cudagraphs()),
)
_OTHER_DRAFTER = "Use an EAGLE, EAGLE-3, single-module MTP, DFlash or DSpark drafter, or lookup."
FOREIGN_SPECULATOR = _feature(
    "a speculator that is not ours",
    _ROUNDS | Gain.LEAN_DRAFTER | Gain.LOOKUP | Gain.AUTO_DEPTH | _MADE_UP_STEPS,
    "only our drafters can be captured in a round, and at several depths",
    _OTHER_DRAFTER,
    _in_config(lambda c: c.speculative_config and not has_our_speculator(c.speculative_config)),
)
_feature(
    "a drafter that cannot be lean",
    Gain.LEAN_DRAFTER,
    "it has layers and steps of its own",
    _OTHER_DRAFTER,
    _in_kind(lambda kind: not kind.lean_drafter),
)
_feature(
    "a drafter that takes no lookup",
    Gain.LOOKUP,
    _UNTRIED,
    _OTHER_DRAFTER,
    _in_kind(lambda kind: not kind.lookup),
)
_feature(
    "dummy weights",
    Gain.SUCCESSORS,
    "a table of what they say would be of no use",
    "Remove --load-format.",
    _in_config(lambda c: c.load_config.load_format == "dummy"),
)
UNCAPTURED_DRAFTER = _feature(
    "no full graphs for the drafter",
    _ROUNDS,
    "a round captures the drafter's passes",
    ALLOW_GRAPHS,
    lambda s: s.speculation.get("enforce_eager") and s.speculation["method"] != "ngram",
)
_feature(
    "this way of accepting drafts",
    Gain.TREES | Gain.DEFAULT_LEAN_DRAFTER,
    "it needs drafts to be verified by matching",
    "Remove draft_sample_method and rejection_sample_method from --speculative-config.",
    _in_config(lambda c: c.speculative_config and not can_match(c)),
)
_feature(
    "synthetic acceptance under `auto`",
    Gain.TREES,
    "it accepts only a tree's first chain, so a tree never pays",
    "Remove rejection_sample_method from --speculative-config.",
    lambda s: (
        s.speculation.get("rejection_sample_method") == "synthetic"
        and isinstance(s.engine, VllmConfig)
        and SpeculationOptions.of(s.engine).auto_depth
    ),
)
CHAIN_DRAFTER = _feature(
    "this kind of drafter",
    Gain.TREES,
    "it cannot grow several branches at once",
    "Use an EAGLE, EAGLE-3, MTP or DFlash drafter, or lookup.",
)

# Attention.
HOST_PLANNED_ATTENTION = _feature(
    "an attention backend that plans on the host", _ROUNDS, _HOST_WORK, OTHER_BACKEND
)
DECODE_ONLY_ATTENTION = _feature(
    "attention that has no full graph for a prompt",
    Gain.MIXED_FULL_GRAPHS,
    "its launches depend on each request's length",
    "On Hopper or later, choose --attention-backend FLASH_ATTN.",
)
UNMASKED_ATTENTION = _feature(
    "attention that takes no tree mask",
    Gain.TREES,
    "our tree kernel does not cover it",
    "Choose FLASH_ATTN, FLASHINFER or TRITON_ATTN and a 16-bit or fp8 cache, if the model allows.",
)
_feature(
    "attention that quantises its output",
    Gain.TREES,
    "our tree kernel writes 16 bits",
    "Remove fuse_attn_quant from --compilation-config.",
    _in_config(lambda c: c.compilation_config.pass_config.fuse_attn_quant),
)

# ReplaySSM. These rows hold only for a Gated DeltaNet model.
_REFUSED = "vLLM refuses it there"


def _no_replayssm(name: str, reason: str, cure: str, in_use: Callable[[Settings], object]) -> None:
    _feature(name, Gain.REPLAYSSM, reason, cure, lambda s: has_delta_net(s.model) and in_use(s))


_no_replayssm(
    "this device's compiler",
    "it does not lower vLLM's kernels for it",
    "Use a GPU.",
    lambda _: not current_platform.device_backend().capabilities.replayssm,
)
_no_replayssm(
    "this model's recurrent layers",
    "it has been tried only on Qwen3.5's, and vLLM has it for few others",
    _OTHER_MODEL,
    lambda s: not _has_qwen3_5_layers(s.model),
)
_no_replayssm(
    "a KV connector or micro-batching",
    _REFUSED,
    "Remove --kv-transfer-config, --kv-offloading-size, --enable-dbo and --ubatch-size.",
    lambda s: s.engine.kv_transfer_config or s.cache.kv_offloading_size or s.parallel.use_ubatching,
)
_no_replayssm(
    "other kernels for recurrent layers",
    _REFUSED,
    "Remove --mamba-backend, --enable-mamba-cache-stochastic-rounding and VLLM_GDN_DECODE_KERNEL.",
    _has_other_recurrent_kernels,
)
_no_replayssm(
    "this many drafts",
    f"it verifies at most {_MAX_REPLAYED_DRAFTS}, and fewer than --replayssm-buffer-len",
    "Lower num_speculative_tokens.",
    lambda s: (
        (s.speculation.get("num_speculative_tokens") or 1)
        > min(_MAX_REPLAYED_DRAFTS, s.cache.replayssm_buffer_len - 1)
    ),
)
_no_replayssm(
    "so long a ring",
    _REFUSED,
    f"Lower --replayssm-buffer-len to {_MAX_RING}.",
    lambda s: s.cache.replayssm_buffer_len > _MAX_RING,
)
_no_replayssm(
    "a draft model, adaptive verification or context parallelism",
    _UNTRIED,
    "Add --use-replayssm to try it.",
    lambda s: (
        s.speculation.get("method") == "draft_model"
        or s.speculation.get("enable_adaptive_verification")
        or s.parallel.decode_context_parallel_size * s.parallel.prefill_context_parallel_size > 1
    ),
)

# A default must never turn a working command into a failure.
_feature(
    "this device",
    Gain.DEFAULT_LEAN_DRAFTER,
    "start-up cannot time its low-precision kernels",
    "Use a GPU.",
    _with_fixed_drafter(
        lambda _: not current_platform.device_backend().capabilities.times_low_precision
    ),
)
_feature(
    "a KV cache of a given size",
    Gain.DEFAULT_LEAN_DRAFTER,
    "the copies might not fit beside it",
    "Remove --kv-cache-memory-bytes and --num-gpu-blocks-override.",
    _with_fixed_drafter(
        lambda c: c.cache_config.kv_cache_memory_bytes or c.cache_config.num_gpu_blocks_override
    ),
)
_feature(
    "sleep mode",
    Gain.DEFAULT_LEAN_DRAFTER,
    "a trainer that writes weights by itself would leave the copies stale",
    "Remove --enable-sleep-mode.",
    _with_fixed_drafter(lambda c: c.model_config.enable_sleep_mode),
)
_feature(
    "draft_lm_head_quantization",
    Gain.DEFAULT_LEAN_DRAFTER,
    "it asks for another copy of the LM head",
    "Remove draft_lm_head_quantization from --speculative-config.",
    lambda s: s.speculation.get("draft_lm_head_quantization"),
)
_feature(
    "a block drafter with a class of its own",
    Gain.DEFAULT_LEAN_DRAFTER,
    "it may have layers and steps of its own",
    _OTHER_DRAFTER,
    _with_fixed_drafter(lambda c: has_own_block_class(c.speculative_config)),
)
_feature(
    "a custom scheduler",
    Gain.DEFAULT_DRAFTER,
    "`auto` needs its own",
    "Remove --scheduler-cls.",
    _in_arguments(lambda args: args.scheduler_cls),
)
_feature(
    "a custom worker",
    Gain.DEFAULT_DRAFTER,
    "`auto` needs ours",
    "Remove --worker-cls.",
    _in_arguments(lambda args: args.worker_cls != "auto"),
)
_feature(
    "--mm-encoder-only",
    Gain.DEFAULT_DRAFTER,
    _NO_DRAFTER,
    "Remove --mm-encoder-only.",
    _in_arguments(lambda args: args.mm_encoder_only),
)
_feature(
    "the Transformers backend",
    Gain.DEFAULT_DRAFTER,
    _NO_DRAFTER,
    "Remove --model-impl.",
    _in_arguments(lambda args: args.model_impl == "transformers"),
)
_feature(
    "this --load-format",
    Gain.DEFAULT_DRAFTER,
    "that loader does not find the drafter's tensors",
    "Remove --load-format.",
    _in_arguments(lambda args: str(args.load_format).lower() not in _LOAD_FORMATS),
)
_feature(
    "--hf-config-path",
    Gain.DEFAULT_DRAFTER,
    "the drafter would not read that configuration",
    "Remove --hf-config-path.",
    _in_arguments(lambda args: args.hf_config_path),
)
_feature(
    "capture sizes in tokens",
    Gain.DEFAULT_DRAFTER,
    "they were chosen for one token a request",
    "Remove --cudagraph-capture-sizes and --max-cudagraph-capture-size.",
    _in_arguments(_gives_sizes_in_tokens),
)
_feature(
    "capture sizes of your own",
    Gain.DEFAULT_DRAFTER,
    "each depth captures them all, which may pass the device's limit on graphs",
    "Remove the sizes from --compilation-config.",
    _in_arguments(_gives_sizes_on_a_limited_device),
)
