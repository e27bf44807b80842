"""The settings that keep an engine off the fast path, for the worker and for `doctor`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def excluded_settings(config: "VllmConfig") -> list[str]:
    """Each of these does host work in every step."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    in_use = {
        "pooling model": model.runner_type == "pooling",
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        # A dense model's replicas are engines of their own.
        "LoRA with data parallelism": config.lora_config is not None
        and parallel.data_parallel_size > 1
        and model.is_moe,
        "expert load balancing": parallel.enable_eplb,
        "encoder cache connector": config.ec_transfer_config is not None,
        "auxiliary outputs": config.aux_output_config.enabled,
        "KV-sharing fast prefill": cache.kv_sharing_fast_prefill,
        "recurrent state replay": cache.use_replayssm or cache.use_kda_recoverssm,
        "per-request attention masks": model.is_mm_prefix_lm or model.rswa_window is not None,
    }
    return [name for name, holds in in_use.items() if holds]
