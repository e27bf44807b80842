"""Turns `method: auto` and `method: none` into settings that vLLM knows."""

from dataclasses import replace
from typing import Any, get_args

from vllm.config import ModelConfig, ParallelConfig
from vllm.config.speculative import SpeculativeMethod
from vllm.engine.arg_utils import EngineArgs
from vllm.transformers_utils.repo_utils import get_subfolder_path

from vllm_accel.compat.front_end import SpeculatorsSettings
from vllm_accel.config import replayssm
from vllm_accel.config.capacity import estimate_capacity
from vllm_accel.config.checkpoints import declares_mtp, recognise_drafter, trained_block
from vllm_accel.config.default import bundles_mtp, lacks_mtp_tensors, target_weights
from vllm_accel.config.gains import Gain, Settings, first_obstacle
from vllm_accel.config.lookup import (
    LOOKUP,
    check_scope,
    drafter_options,
    lookup_options,
    offer_lookup,
    with_ngram_as_lookup,
)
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

# The depth under `auto` wherever it cannot change from step to step.
FIXED_DEPTH = 3
# A block drafter drafts deep at no further cost, so its ceiling is its block, up to this.
BLOCK_CEILING = 15
TURN_OFF = """--speculative-config '{"method": "none"}'"""
# Each of these decides how many drafts a step has, as `auto` does.
_DEPTH_SETTINGS = ("num_speculative_tokens_per_batch_size", "enable_adaptive_verification")
# vLLM warms up with a prompt that is one token longer than a decode step of depth + 1.
WARMUP_EXTRA_TOKENS = 2


def resolve_speculation(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig
) -> tuple[dict[str, Any] | None, SpeculationOptions]:
    """vLLM's speculative settings, with the --spec-* flags folded in, and our own."""
    settings = with_ngram_as_lookup(given_settings(args))
    if settings and not any(settings.get(key) for key in ("method", "model", "subfolder")):
        settings["method"] = "auto"
    # For a bundled drafter, `build_speculation` has already logged why the default is off.
    if not settings and target.runner_type == "generate" and not bundles_mtp(target):
        offer_lookup()
    if settings.get("method") == "none" or not settings:
        return None, SpeculationOptions.parse({}, args.additional_config)
    auto = settings.get("method") == "auto"
    options = SpeculationOptions.parse(settings, args.additional_config, auto=auto)
    if settings.get("method") == LOOKUP or (auto and not _has_drafter(settings, target)):
        options = lookup_options(settings, options)
    else:
        options = drafter_options(settings, options)
    check_scope(options, args.scheduler_cls)
    settings = {key: value for key, value in settings.items() if key not in keys_of(SPECULATION)}
    if (depth := settings.get("num_speculative_tokens")) is not None:
        settings["num_speculative_tokens"] = int(float(depth))
    _check_tree_nodes(options.tree_nodes, settings.get("num_speculative_tokens"), args)
    if not auto:
        return settings, options

    for key in _DEPTH_SETTINGS:
        if settings.get(key):
            raise AccelError(f"method 'auto' chooses the depth itself. Remove {key}.")
    if args.scheduler_cls is not None:
        raise AccelError(
            "method 'auto' needs its own scheduler. Remove --scheduler-cls, or name a method "
            "and num_speculative_tokens."
        )
    if settings.get("subfolder") and not settings.get("model"):
        folder = settings.pop("subfolder")
        settings["model"] = get_subfolder_path(target.model, folder, target.revision)
    settings["method"] = _method(settings, target)
    ceiling = settings.get("num_speculative_tokens") or _ceiling(settings, args, target, parallel)
    ceiling = min(ceiling, options.tree_nodes or ceiling)
    if ceiling > (room := depth_room(args, target)) >= 1:
        logger.info(
            "vllm_accel: the ceiling is %d drafts, as --max-num-batched-tokens or "
            "--max-model-len has room for no more.",
            room,
        )
        ceiling = room
    engine = Settings.of_arguments(args, target, parallel, settings)
    if feature := first_obstacle(Gain.AUTO_DEPTH, engine):
        ceiling = min(ceiling, FIXED_DEPTH)
        logger.warning(
            "vllm_accel: the depth is fixed at %d with %s: %s.",
            ceiling,
            feature.name,
            feature.reason,
        )
    settings["num_speculative_tokens"] = ceiling
    return settings, replace(options, auto_method=True, auto_depth=feature is None)


def _check_tree_nodes(nodes: int | None, depth: int | None, args: EngineArgs) -> None:
    if nodes and depth and nodes < depth:
        raise AccelError(
            f"A tree of {nodes} nodes cannot be {depth} deep. Raise tree_nodes, lower "
            'num_speculative_tokens, or set "tree_nodes": 0 for chains.'
        )
    if nodes and args.scheduler_cls is not None:
        raise AccelError("tree_nodes needs its own scheduler. Remove it, or --scheduler-cls.")


def given_settings(args: EngineArgs) -> dict[str, Any]:
    """What the user wrote, on top of what a checkpoint in the speculators format implies."""
    given = args.speculative_config
    settings = with_underscores(given or {})
    for flag, key, value in (
        ("--spec-method", "method", args.spec_method),
        ("--spec-model", "model", args.spec_model),
        ("--spec-tokens", "num_speculative_tokens", args.spec_tokens),
    ):
        if value is not None and key in settings:
            raise AccelError(f"{flag} and {key} in --speculative-config say the same. Drop one.")
        if value is not None:
            settings[key] = value
    if not isinstance(given, SpeculatorsSettings):
        return settings
    method, implied = settings.get("method"), given.implied["method"]
    if method != implied and method in get_args(SpeculativeMethod):
        raise AccelError(
            f"{given.implied['model']!r} is a speculators checkpoint for {implied!r}, not "
            f"{method!r}. Leave the method out, or use 'auto' or 'none'."
        )
    # The checkpoint's depth is its maker's guess at the best fixed one, so it is no ceiling.
    return ({"model": given.implied["model"]} if method == "auto" else given.implied) | settings


def depth_room(args: EngineArgs, target: ModelConfig) -> int:
    """The most drafts that a step's token budget and the longest request have room for."""
    tokens = min(args.max_num_batched_tokens or target.max_model_len, target.max_model_len)
    return int(tokens) - WARMUP_EXTRA_TOKENS


def _ceiling(
    settings: dict[str, Any], args: EngineArgs, target: ModelConfig, parallel: ParallelConfig
) -> int:
    block = trained_block(settings["method"], settings.get("model"), settings.get("revision"))
    if not target.is_hybrid:
        return min(block or CEILING, BLOCK_CEILING)
    most = min(block or HYBRID_CEILING, HYBRID_CEILING)
    if ring := replayssm.buffer_len(args, target, parallel, settings):
        most = max(1, min(most, ring - 1))
    capacity = estimate_capacity(args, target, parallel, target_weights(target), ring)
    if capacity is None:
        return most
    ceiling = max(1, capacity.ceiling(most))
    logger.info(
        "vllm_accel: the ceiling is %d drafts, chosen from the memory: %s. To draft deeper, "
        "%sset num_speculative_tokens.",
        ceiling,
        capacity.describe(ceiling),
        "lower --max-num-seqs or " if ceiling < most else "",
    )
    return ceiling


def _method(settings: dict[str, Any], target: ModelConfig) -> str:
    if (drafter := settings.get("model")) is not None:
        return recognise_drafter(drafter, settings.get("revision"))
    if _has_drafter(settings, target):
        return "mtp"
    logger.info(
        'vllm_accel: no "model" is given and %r has no single-module MTP drafter, so drafts come '
        "from lookup alone.",
        target.model,
    )
    return LOOKUP


def _has_drafter(settings: dict[str, Any], target: ModelConfig) -> bool:
    if settings.get("model") or settings.get("subfolder"):
        return True
    return declares_mtp(target) and not lacks_mtp_tensors(target, target_weights(target))
