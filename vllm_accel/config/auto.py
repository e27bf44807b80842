"""Turns `method: auto`, `method: none` or silence into settings that vLLM knows."""

from dataclasses import replace
from typing import Any

from vllm.config import ModelConfig, ParallelConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_accel.config.checkpoints import bundles_mtp, declares_mtp, recognise_head
from vllm_accel.config.options import (
    CEILING,
    HYBRID_CEILING,
    SPECULATION,
    SpeculationOptions,
    keys_of,
    with_underscores,
)
from vllm_accel.errors import AccelError
from vllm_accel.logger import logger

LOCKSTEP_DEPTH = 3
TURN_OFF = """--speculative-config '{"method": "none"}'"""
# Each of these decides how many drafts a step has, as `auto` does.
RIVAL_SETTINGS = ("num_speculative_tokens_per_batch_size", "enable_adaptive_verification")


def resolve_speculation(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig
) -> tuple[dict[str, Any] | None, SpeculationOptions]:
    """vLLM's speculative settings, with the --spec-* flags folded in, and our own."""
    settings = given_settings(args)
    by_default = not settings and _drafts_by_default(args, target, parallel)
    if by_default or (settings and not settings.get("method") and not settings.get("model")):
        settings["method"] = "auto"
    if settings.get("method") == "none" or not settings:
        return None, SpeculationOptions.parse({}, args.additional_config)
    auto = settings.get("method") == "auto"
    options = SpeculationOptions.parse(settings, args.additional_config, auto=auto)
    settings = {key: value for key, value in settings.items() if key not in keys_of(SPECULATION)}
    if (depth := settings.get("num_speculative_tokens")) is not None:
        settings["num_speculative_tokens"] = int(float(depth))
    if not auto:
        return settings, options

    for rival in RIVAL_SETTINGS:
        if settings.get(rival):
            raise AccelError(f"method 'auto' chooses the depth itself. Remove {rival}.")
    if args.scheduler_cls is not None:
        raise AccelError(
            "method 'auto' needs its own scheduler. Remove --scheduler-cls, or name a method "
            "and num_speculative_tokens."
        )
    settings["method"] = _method(settings, target)
    ceiling = settings.get("num_speculative_tokens")
    if ceiling is None:
        ceiling = HYBRID_CEILING if target.is_hybrid else CEILING
    lockstep = parallel.data_parallel_size > 1 and target.is_moe
    if lockstep:
        ceiling = min(ceiling, LOCKSTEP_DEPTH)
        logger.warning(
            "vllm_accel: the depth is fixed at %d: data-parallel ranks of an MoE model step "
            "together, and their schedulers cannot agree on one.",
            ceiling,
        )
    settings["num_speculative_tokens"] = ceiling
    if by_default:
        _announce_default(target, ceiling)
    return settings, replace(options, auto_depth=not lockstep)


def given_settings(args: EngineArgs) -> dict[str, Any]:
    settings = with_underscores(args.speculative_config or {})
    for flag, key, value in (
        ("--spec-method", "method", args.spec_method),
        ("--spec-model", "model", args.spec_model),
        ("--spec-tokens", "num_speculative_tokens", args.spec_tokens),
    ):
        if value is not None and key in settings:
            raise AccelError(f"{flag} and {key} in --speculative-config say the same. Drop one.")
        if value is not None:
            settings[key] = value
    return settings


def _method(settings: dict[str, Any], target: ModelConfig) -> str:
    if (head := settings.get("model")) is not None:
        return recognise_head(head, settings.get("revision"))
    if declares_mtp(target):
        return "mtp"
    raise AccelError(
        f"method 'auto' needs a drafter, and {target.model!r} has no single-module MTP head. Add "
        '"model": an EAGLE or EAGLE-3 checkpoint to --speculative-config.'
    )


def _drafts_by_default(args: EngineArgs, target: ModelConfig, parallel: ParallelConfig) -> bool:
    if target.runner_type != "generate" or not bundles_mtp(target):
        return False
    # A default must never turn a working command line into an error.
    conflicts = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1 and target.is_moe,
        "context parallelism": parallel.decode_context_parallel_size > 1
        or parallel.prefill_context_parallel_size > 1,
        "LoRA": args.enable_lora,
        "a KV connector": args.kv_transfer_config is not None,
        "custom logits processors": bool(target.logits_processors),
        "a custom scheduler": args.scheduler_cls is not None,
        "trace replay": target.enable_trace_replay,
        "watermarking": args.watermark_config is not None,
    }
    conflict = next((name for name, holds in conflicts.items() if holds), None)
    if conflict:
        logger.info(
            "vllm_accel: this checkpoint's MTP head is not used by default with %s.", conflict
        )
    return conflict is None


def _announce_default(target: ModelConfig, ceiling: int) -> None:
    cost = "one more layer of KV cache"
    if target.is_hybrid:
        cost += f" and {ceiling + 1} recurrent states a request in place of 1"
    logger.info(
        "vllm_accel: this checkpoint bundles an MTP head, so speculation is on (method auto, up "
        "to %d drafts). It costs %s. Turn it off with %s.",
        ceiling,
        cost,
        TURN_OFF,
    )
