"""Refuses settings that are misspelt, out of range or another plugin's, before weights load."""

import json
from dataclasses import fields
from typing import Any, Literal, get_args, get_origin

from vllm.config import CompilationConfig, CUDAGraphMode, VllmConfig
from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

from vllm_accel.config import modelslim, vllm_ascend
from vllm_accel.config.auto import TURN_OFF, WARMUP_EXTRA_TOKENS, given_settings
from vllm_accel.config.drafter_kinds import kind_of
from vllm_accel.config.lookup import LOOKUP
from vllm_accel.config.options import (
    ADDITIONAL,
    SPECULATION,
    SpeculationOptions,
    keys_of,
    refuse_unknown,
)
from vllm_accel.errors import AccelError
from vllm_accel.logger import logger

# The fast path's graph holds every draft step, and few drafts this deep are ever accepted.
MAX_DEPTH = 16
# Every request of a step verifies this many, with a match or without.
MAX_LOOKUP_DEPTH = 32
COMPILATION = "--compilation-config"
_SIZE_LISTS = (
    "cudagraph_capture_sizes",
    "decode_cudagraph_capture_request_sizes",
    "prefill_cudagraph_capture_token_sizes",
)


def check_arguments(args: EngineArgs) -> None:
    modelslim.select_method(args)
    if not isinstance(args.speculative_config, dict | None):
        raise AccelError(f"{SPECULATION} takes a JSON object, not {args.speculative_config!r}.")
    settings = given_settings(args)
    check_speculative_settings(settings)
    SpeculationOptions.parse(settings, args.additional_config)
    sizes = {name: getattr(args.compilation_config, name) for name in _SIZE_LISTS}
    for name, given in (
        *sizes.items(),
        ("--cudagraph-capture-sizes", args.cudagraph_capture_sizes),
    ):
        if given and min(given) < 1:
            raise AccelError(f"Each size in {name} must be 1 or more, not {min(given)}.")
    for message in vllm_ascend.ignored_variables() + vllm_ascend.ignored_keys(
        args.additional_config
    ):
        logger.warning("vllm_accel: %s", message)


def check_speculative_settings(settings: dict[str, Any]) -> None:
    types = {field.name: field.type for field in fields(SpeculativeConfig) if field.init}
    for key, value in settings.items():
        if hint := vllm_ascend.REMOVED_SPECULATIVE_KEYS.get(key):
            raise AccelError(f"{key} in {SPECULATION} is gone from vLLM. {hint}")
        if key in keys_of(ADDITIONAL):
            raise AccelError(f"{key} is not a key of {SPECULATION}. Move it under {ADDITIONAL}.")
        refuse_unknown(SPECULATION, "key", key, [*keys_of(SPECULATION), *types])
        if key != "method" and get_origin(types.get(key)) is Literal:
            refuse_unknown(SPECULATION, key, value, get_args(types[key]))
    if not isinstance(model := settings.get("model"), str | None):
        raise AccelError(f"model in {SPECULATION} must be a folder or a Hub name, not {model!r}.")
    method = settings.get("method")
    if method in (False, "off"):  # YAML reads `off` and `no` as false
        raise AccelError(f"{SPECULATION} has no method {method!r}. For no drafts, use {TURN_OFF}.")
    if method is not None:
        methods = ["auto", "none", *get_args(SpeculativeMethod), *registered_speculative_methods()]
        refuse_unknown(SPECULATION, "method", method, methods)
    depth = settings.get("num_speculative_tokens")
    if depth is not None and method != "none" and not _is_count(depth):
        raise AccelError(
            f"num_speculative_tokens must be a whole number, 1 or more, not {depth!r}. For no "
            f"drafts, use {TURN_OFF}."
        )


def _is_count(value: Any) -> bool:
    """As lenient as vLLM, which also takes 3.0 and "3"."""
    try:
        return not isinstance(value, bool) and float(value).is_integer() and float(value) >= 1
    except (TypeError, ValueError, OverflowError):
        return False


def check_compilation_flag(text: str) -> None:
    try:
        settings = json.loads(text)
    except ValueError:  # vLLM reads more than JSON, and has its own message for the rest
        return
    for key, value in settings.items() if isinstance(settings, dict) else ():
        refuse_unknown(COMPILATION, "key", key, [f.name for f in fields(CompilationConfig)])
        if key == "cudagraph_mode" and isinstance(value, str):
            refuse_unknown(COMPILATION, key, value.upper(), CUDAGraphMode.__members__)


def check_depth(config: VllmConfig) -> None:
    """Runs on the finished configuration, since the limit depends on the speculator's class."""
    speculation = config.speculative_config
    if speculation is None:
        return
    kind = kind_of(speculation)
    unrolled = kind and not speculation.speculator_config.parallel_drafting
    for applies, drafter, most in (
        (unrolled, "an EAGLE or MTP drafter", MAX_DEPTH),
        (speculation.custom_method == LOOKUP, "lookup", MAX_LOOKUP_DEPTH),
    ):
        if applies and config.num_speculative_tokens > most:
            raise AccelError(
                f"num_speculative_tokens is {config.num_speculative_tokens}, and {drafter} makes "
                f"at most {most}. Set it to {most} or less."
            )
    needed = config.num_speculative_tokens + WARMUP_EXTRA_TOKENS
    needed += speculation.max_num_new_slots_for_drafting
    if (budget := config.scheduler_config.max_num_batched_tokens) < needed:
        raise AccelError(
            f"A depth of {config.num_speculative_tokens} needs steps of {needed} tokens, and "
            f"--max-num-batched-tokens is {budget}. Raise that, or lower num_speculative_tokens."
        )
