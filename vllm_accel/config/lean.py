"""Decides on the lean drafter for a fixed method, where the user did not."""

from dataclasses import replace

from vllm.config import VllmConfig

from vllm_accel.config.drafter_kinds import kind_of
from vllm_accel.config.gains import Feature, Gain, Settings, obstacles
from vllm_accel.config.options import SPECULATION, SpeculationOptions
from vllm_accel.logger import logger

TURN_ON = f'Set "lean_drafter": true in {SPECULATION}.'


def default_obstacle(config: VllmConfig) -> Feature | None:
    """Start-up times the copies in graphs, which says little of steps off the fast path."""
    settings = Settings.of(config)
    needed = (Gain.LEAN_DRAFTER, Gain.DEFAULT_LEAN_DRAFTER, Gain.FAST_PATH)
    return next((feature for gain in needed for feature in obstacles(gain, settings)), None)


def settle_lean_drafter(config: VllmConfig) -> None:
    options, speculation = SpeculationOptions.of(config), config.speculative_config
    if options.lean_drafter is not None or speculation is None or kind_of(speculation) is None:
        return
    if feature := default_obstacle(config):
        logger.info("vllm_accel: the lean drafter is not used by default with %s.", feature.name)
    assert isinstance(config.additional_config, dict)
    settled = replace(options, lean_drafter=feature is None)
    config.additional_config = settled.added_to(config.additional_config)
