"""Refuses settings that are misspelt, out of range or another plugin's, before weights load."""

from collections.abc import Collection
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, get_args

from vllm.config import VllmConfig
from vllm.config.speculative import SpeculativeConfig, SpeculativeMethod
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.worker.gpu.spec_decode.speculator_config import registered_speculative_methods

from vllm_accel import migration
from vllm_accel.errors import AccelError
from vllm_accel.observability.counters import logger
from vllm_accel.options import SWITCHES
from vllm_accel.scheduling.auto import TURN_OFF, given_settings

# A round graph unrolls every draft step, and few drafts this deep are ever accepted.
MAX_DEPTH = 16
# The classes that worker/v2/spec_decode takes over, by name: importing them needs a worker.
REPLACED_SPECULATORS = (
    "vllm.v1.worker.gpu.spec_decode.eagle.speculator.EagleSpeculator",
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator.MTPSpeculator",
)


def check_arguments(args: EngineArgs) -> None:
    migration.refuse_ascend_quantization(args.quantization)
    check_speculative_settings(given_settings(args))
    for message in migration.ignored_variables() + migration.ignored_keys(args.additional_config):
        logger.warning("vllm_accel: %s", message)


def check_speculative_settings(settings: dict[str, Any]) -> None:
    keys = [*SWITCHES, *(field.name for field in fields(SpeculativeConfig) if field.init)]
    for key in settings:
        if cure := migration.REMOVED_SPECULATIVE_KEYS.get(key):
            raise AccelError(f"{key} in --speculative-config is gone from vLLM. {cure}")
        _refuse_unknown("key", key, keys)
    method = settings.get("method")
    if method is not None:
        methods = ["auto", "none", *get_args(SpeculativeMethod), *registered_speculative_methods()]
        _refuse_unknown("method", method, methods)
    depth = settings.get("num_speculative_tokens")
    if isinstance(depth, int) and depth < 1 and method != "none":
        raise AccelError(
            f"num_speculative_tokens must be 1 or more, not {depth}. For no drafts, use {TURN_OFF}."
        )


def check_depth(config: VllmConfig) -> None:
    """This waits for the drafter's configuration, which decides whose speculator will run."""
    speculation = config.speculative_config
    if speculation is None or config.num_speculative_tokens <= MAX_DEPTH:
        return
    if speculation.speculator_config.speculator_class in REPLACED_SPECULATORS:
        raise AccelError(
            f"num_speculative_tokens is {config.num_speculative_tokens}, and an EAGLE or MTP head "
            f"drafts at most {MAX_DEPTH}. Set it to {MAX_DEPTH} or less."
        )


def _refuse_unknown(kind: str, given: object, valid: Collection[str]) -> None:
    if given not in valid:
        (nearest,) = get_close_matches(str(given).lower(), valid, n=1, cutoff=0)
        raise AccelError(
            f"--speculative-config has no {kind} {given!r}. The nearest valid one is {nearest!r}."
        )
