"""Decides whether a checkpoint's own MTP drafter runs when nothing is said about speculation.

A default must never turn a working command into a failure, or take much away.
"""

from collections.abc import Iterator

from vllm import envs
from vllm.config import ModelConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from vllm_accel.config.checkpoints import declares_mtp
from vllm_accel.config.weights import Weights, read_weights
from vllm_accel.errors import AccelError

# The model types that draft without being asked. Others must ask for `auto`, because vLLM
# refuses the MTP drafters of some.
DEFAULT_FAMILIES = ("qwen3_5", "qwen3_next")
# The loaders that find the drafter's tensors among the target's.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer", "dummy")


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


def unsupported_setting(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig
) -> str | None:
    """The first setting that speculation would break, or make much slower."""
    return next((name for name, used in _settings(args, target, parallel) if used), None)


def _settings(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig
) -> Iterator[tuple[str, object]]:
    """Each setting's name for the log, and a value that is true if it is in use."""
    # The depth would be fixed, which is slower than no speculation under load.
    yield "data parallelism", parallel.data_parallel_size > 1 and target.is_moe
    yield "an external launcher", parallel.distributed_executor_backend == "external_launcher"
    yield "a custom scheduler", args.scheduler_cls
    yield "a custom worker", args.worker_cls != "auto"
    # These have no fast path, or have not been tried with the bundled drafter.
    yield "pipeline parallelism", parallel.pipeline_parallel_size > 1
    yield "context parallelism", parallel.decode_context_parallel_size > 1
    yield "context parallelism", parallel.prefill_context_parallel_size > 1
    yield "micro-batching", parallel.use_ubatching
    yield "expert load balancing", parallel.enable_eplb or parallel.enable_elastic_ep
    yield "batch-sharded sampling", args.enable_batch_sharded_sampling
    yield "LoRA", args.enable_lora
    yield "a KV connector", args.kv_transfer_config or args.kv_offloading_size
    yield "an encoder cache connector", args.ec_transfer_config
    yield "custom logits processors", target.logits_processors
    yield "sampling masks", args.return_sampling_mask
    yield "routed experts in the output", args.enable_return_routed_experts
    # vLLM refuses a drafter, or the drafter cannot work.
    yield "trace replay", target.enable_trace_replay
    yield "watermarking", args.watermark_config
    yield "--kv-sharing-fast-prefill", args.kv_sharing_fast_prefill
    yield "--use-replayssm", args.use_replayssm
    yield "--mm-encoder-only", args.mm_encoder_only
    yield "prompt embeddings", args.enable_prompt_embeds
    yield "the Transformers backend", args.model_impl == "transformers"
    yield f"--load-format {args.load_format}", str(args.load_format).lower() not in _LOAD_FORMATS
    yield "--hf-config-path", args.hf_config_path
    # The depth follows the load, and the rounding follows the depth.
    yield "VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT
    # Sizes in tokens were chosen for one token a request. Any sizes are captured once for each
    # depth, which may pass a device's limit on graphs.
    graphs = args.compilation_config
    in_tokens = [args.cudagraph_capture_sizes, args.max_cudagraph_capture_size]
    in_tokens += [graphs.cudagraph_capture_sizes, graphs.max_cudagraph_capture_size]
    yield "capture sizes in tokens", any(in_tokens)
    others = graphs.decode_cudagraph_capture_request_sizes
    others = others or graphs.prefill_cudagraph_capture_token_sizes
    yield "capture sizes of your own", others and current_platform.limits_graphs()
