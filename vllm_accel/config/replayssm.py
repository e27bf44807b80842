"""Turns on vLLM's ReplaySSM where a Gated DeltaNet model speculates, unless the user chose."""

from collections.abc import Mapping
from typing import Any

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_accel.compat.replayssm import Given
from vllm_accel.config.capacity import has_delta_net
from vllm_accel.config.gains import Gain, Settings, first_obstacle
from vllm_accel.config.options import ADDITIONAL, SpeculationOptions
from vllm_accel.errors import AccelError
from vllm_accel.logger import logger

# Half of vLLM's default, and the least that holds a step of 7 drafts. With 16, the ring adds 28%
# to each of Qwen3.5's states in place of 19%, and too few requests fit beside a drafter.
BUFFER_LEN = 8
TURN_OFF = "--no-use-replayssm"


def is_declined(args: EngineArgs) -> bool:
    """In Python, `use_replayssm=False` is also what no argument gives. Our key serves there."""
    allowed = SpeculationOptions.parse({}, args.additional_config).replayssm
    if args.use_replayssm and not allowed:
        raise AccelError(f"--use-replayssm contradicts replayssm in {ADDITIONAL}. Drop one.")
    return not allowed or isinstance(args.use_replayssm, Given)


def buffer_len(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, speculation: Mapping[str, Any]
) -> int:
    """ReplaySSM's, or 0 if this engine will keep a state for each draft."""
    length = args.replayssm_buffer_len
    if is_declined(args) or not has_delta_net(target):
        return 0
    if args.use_replayssm:
        return int(length)
    if first_obstacle(Gain.REPLAYSSM, Settings.of_arguments(args, target, parallel, speculation)):
        return 0
    is_given = isinstance(length, Given) or length != EngineArgs.replayssm_buffer_len
    return int(length) if is_given else BUFFER_LEN


def announce(
    args: EngineArgs, target: ModelConfig, parallel: ParallelConfig, speculation: Mapping[str, Any]
) -> None:
    if not has_delta_net(target) or args.use_replayssm or is_declined(args):
        return
    settings = Settings.of_arguments(args, target, parallel, speculation)
    if feature := first_obstacle(Gain.REPLAYSSM, settings):
        logger.info(
            "vllm_accel: a request holds a recurrent state for each draft, because ReplaySSM is "
            "off with %s: %s.",
            feature.name,
            feature.reason,
        )
    else:
        logger.info(
            "vllm_accel: ReplaySSM is on, so a request holds no recurrent state for each draft. "
            "Turn it off with %s.",
            TURN_OFF,
        )


def apply_replayssm(config: VllmConfig) -> None:
    """vLLM builds the cache's settings before the drafter's, and checks them after this."""
    if length := SpeculationOptions.of(config).replayssm_buffer_len:
        config.cache_config.use_replayssm = True
        config.cache_config.replayssm_buffer_len = length
