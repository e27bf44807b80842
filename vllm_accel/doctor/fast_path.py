"""Says whether an engine would get the fast path, as far as its configuration tells."""

from vllm.config import VllmConfig

from vllm_accel.config.fast_path import excluded_settings
from vllm_accel.doctor.report import Check, Plan


def check_fast_path(config: VllmConfig, plan: Plan) -> Check:
    parallel, speculation = config.parallel_config, config.speculative_config
    # The worker learns these from the objects that vLLM builds for them.
    in_use = {
        "no full decode graphs for the target": not plan.decode_requests,
        "micro-batching": parallel.use_ubatching,
        "batch-sharded sampling": parallel.enable_batch_sharded_sampling,
        "watermarking": config.watermark_config is not None,
    }
    if speculation is not None:
        ours = _is_ours(str(speculation.speculator_config.speculator_class))
        in_use |= {
            f"the speculative method {speculation.method}": not ours,
            "an eager drafter": speculation.enforce_eager and bool(plan.decode_requests),
            "adaptive verification": speculation.enable_adaptive_verification,
        }
    if reasons := excluded_settings(config) + [name for name in in_use if in_use[name]]:
        message = (
            f"This engine would get no fast path, because of: {'; '.join(reasons)}. It would "
            "serve, with more host work in every step. Do without those to get it."
        )
        return Check("fast path", "warning", message)
    message = "No setting rules it out. The model and its attention backend are judged at start-up."
    return Check("fast path", "ok", message)


def _is_ours(speculator: str) -> bool:
    # This imports vLLM's model runner, which a command line with no drafter does not need.
    from vllm_accel.worker.v2.spec_decode.replacements import REPLACEMENTS

    replaced = {f"{stock.__module__}.{stock.__name__}" for stock in REPLACEMENTS}
    return speculator in replaced or speculator.startswith("vllm_accel.")
