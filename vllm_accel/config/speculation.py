"""Builds the speculative configuration: what the user asked for, or else our default."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

from pydantic import ValidationError
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_accel.compat import drafters as drafters_compat
from vllm_accel.config import default, replayssm
from vllm_accel.config.auto import (
    FIXED_DEPTH,
    TURN_OFF,
    depth_room,
    given_settings,
    resolve_speculation,
)
from vllm_accel.config.capacity import estimate_capacity
from vllm_accel.config.checkpoints import translate_drafter
from vllm_accel.config.drafter_checks import check_drafter, check_names_a_drafter, drafter_weights
from vllm_accel.config.drafter_kinds import KINDS, kind_names, kind_of
from vllm_accel.config.gains import Gain, Settings, first_obstacle, has_our_speculator
from vllm_accel.config.lookup import LOOKUP, check_scope
from vllm_accel.config.options import CEILING, HYBRID_CEILING, SPECULATION, SpeculationOptions
from vllm_accel.errors import AccelError
from vllm_accel.logger import logger

# vLLM's own constructor, from settings that it knows.
Create = Callable[[dict[str, Any]], SpeculativeConfig]
Built = tuple[SpeculativeConfig | None, SpeculationOptions]


class _DefaultOff(Exception):
    """Holds the reason, as the end of a sentence."""


def build_speculation(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, create: Create
) -> Built:
    if not given_settings(args) and default.bundles_mtp(target):
        try:
            return _build_default(args, target, parallel, create)
        except _DefaultOff as reason:
            logger.info(
                "vllm_accel: this checkpoint's MTP drafter is not used by default %s. To ask for "
                """it, add --speculative-config '{"method": "auto"}'.""",
                reason,
            )
    return _build(args, target, parallel, create)


def _build(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, create: Create
) -> Built:
    settings, options = resolve_speculation(args, target, parallel)
    if settings is None:
        return None, options
    check_names_a_drafter(settings, target)
    weights = drafter_weights(settings, args, target)
    speculation = _created(settings, create)
    options = _options_that_can_run(speculation, options, given_settings(args))
    if options.auto_depth and not has_our_speculator(speculation):
        options = replace(options, auto_depth=False)
        # A block costs the drafter one pass whatever its length, so it is kept whole.
        depth = speculation.num_speculative_tokens
        if depth > FIXED_DEPTH and not speculation.speculator_config.parallel_drafting:
            depth = FIXED_DEPTH
            speculation = _created(settings | {"num_speculative_tokens": depth}, create)
        logger.warning(
            "vllm_accel: the depth is fixed at %d: vLLM's %s drafts at one depth only.",
            depth,
            _speculator_name(speculation),
        )
    # With no `model`, vLLM may have found the drafter in a subfolder of the target.
    found = speculation.draft_model_config
    if not settings.get("model") and found and found.model != target.model:
        weights = drafter_weights(settings | {"model": found.model}, args, target)
    check_drafter(speculation, weights)
    replayssm.announce(args, target, parallel, vars(speculation))
    length = replayssm.buffer_len(args, target, parallel, vars(speculation))
    return speculation, replace(options, replayssm_buffer_len=length)


def _created(settings: dict[str, Any], create: Create) -> SpeculativeConfig:
    drafters_compat.translate_configs_with(translate_drafter)
    try:
        return create(settings)
    except AccelError:
        raise
    except Exception as error:  # A malformed config.json ends in errors of every kind.
        cause = error.errors()[0] if isinstance(error, ValidationError) else {"msg": str(error)}
        words = " ".join([*map(str, cause.get("loc", ())), *cause["msg"].split()])
        # The list of every architecture that vLLM has would bury the cause.
        words = words.removeprefix("Value error, ").partition(" Supported architectures")[0]
        if not isinstance(error, ValueError | OSError | NotImplementedError):
            words = f"{type(error).__name__}: {words.rstrip('.')}. Check the drafter's config.json."
        drafter = f" for the drafter {settings['model']!r}" if settings.get("model") else ""
        raise AccelError(f"vLLM refuses {SPECULATION}{drafter}: {words}") from error


def _speculator_name(speculation: SpeculativeConfig) -> str:
    return str(speculation.speculator_config.speculator_class).rpartition(".")[2]


def _options_that_can_run(
    speculation: SpeculativeConfig, options: SpeculationOptions, given: dict[str, Any]
) -> SpeculationOptions:
    """Turns off the defaults that this drafter cannot run with, and refuses such a request."""
    if speculation.custom_method == LOOKUP:
        return options
    kind = kind_of(speculation)
    off: dict[str, Any] = {}
    for switch in ("lean_drafter", "lookup"):
        if not getattr(options, switch) or (kind and getattr(kind, switch)):
            continue
        if given.get(switch) is not None:
            able = kind_names([each for each in KINDS if getattr(each, switch)])
            raise AccelError(
                f"{switch} cannot run with {_speculator_name(speculation)}, only with these "
                f"drafters: {able}. Remove it from {SPECULATION}."
            )
        off[switch] = False
    options = replace(options, **off)
    check_scope(options, scheduler_cls=None)
    return options


def _build_default(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, create: Create
) -> Built:
    settings = Settings.of_arguments(args, target, parallel, {"method": "auto"})
    if feature := first_obstacle(Gain.DEFAULT_DRAFTER, settings):
        raise _DefaultOff(f"with {feature.name}")
    ceiling = most = min(HYBRID_CEILING if target.is_hybrid else CEILING, depth_room(args, target))
    if ceiling < 1:
        raise _DefaultOff("with so low a --max-num-batched-tokens or --max-model-len")
    if ring := replayssm.buffer_len(args, target, parallel, settings.speculation):
        ceiling = most = min(most, ring - 1)
        if ceiling < 1:
            raise _DefaultOff("with so low a --replayssm-buffer-len")
    cost = "it takes one more layer of KV cache"
    if capacity := estimate_capacity(args, target, parallel, default.target_weights(target), ring):
        if not capacity.requests(1, target.max_model_len):
            raise _DefaultOff("because a request of --max-model-len tokens might not fit beside it")
        if not (ceiling := capacity.ceiling(most)):
            raise _DefaultOff(
                f"because with even one draft {capacity.describe(1)}. A lower --max-num-seqs "
                "leaves memory for it"
            )
        cost = capacity.describe(ceiling)
        if ceiling < most:
            cost += f". A lower --max-num-seqs leaves memory for a ceiling of up to {most}"

    asked = copy(args)
    asked.speculative_config = {"method": "auto", "num_speculative_tokens": ceiling}
    try:
        speculation, options = _build(asked, target, parallel, create)
    except AccelError as error:
        raise _DefaultOff(f"({error})") from error
    assert speculation is not None
    if (speculation.speculator_config.max_model_len or target.max_model_len) < target.max_model_len:
        raise _DefaultOff("because vLLM would lower --max-model-len to the drafter's")
    logger.info(
        "vllm_accel: this checkpoint bundles an MTP drafter, so speculation is on (method auto, "
        "ceiling %d): %s. Turn it off with %s.",
        ceiling,
        cost,
        TURN_OFF,
    )
    return speculation, options
