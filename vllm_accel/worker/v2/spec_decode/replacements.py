"""Which of our drafters takes the place of each of vLLM's speculators."""

from collections.abc import Callable

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from vllm_accel.compilation.manager import GraphContext
from vllm_accel.config.options import SWITCHES, SpeculationOptions
from vllm_accel.drafters.base import Drafter
from vllm_accel.errors import AccelError
from vllm_accel.observability.counters import StepCounters
from vllm_accel.worker.v2.spec_decode.block.speculator import (
    AccelDFlashSpeculator,
    AccelDSparkSpeculator,
)
from vllm_accel.worker.v2.spec_decode.speculator import AccelEagleSpeculator, AccelMTPSpeculator

DrafterClass = Callable[[VllmConfig, torch.device, GraphContext, StepCounters], Drafter]
# By exact type: a subclass of these is some model's own speculator, and stays as it is.
REPLACEMENTS: dict[type, DrafterClass] = {
    EagleSpeculator: AccelEagleSpeculator,
    MTPSpeculator: AccelMTPSpeculator,
    DFlashSpeculator: AccelDFlashSpeculator,
    DSparkSpeculator: AccelDSparkSpeculator,
}


def refuse_our_options(speculator: object, config: VllmConfig) -> None:
    """For a speculator that stays vLLM's. The lean drafter and lookup are parts of ours."""
    options = SpeculationOptions.of(config)
    if asked := [name for name in SWITCHES if getattr(options, name)]:
        off = ", ".join(f'"{name}": false' for name in asked)
        raise AccelError(
            f"{' and '.join(asked)} cannot run with {type(speculator).__name__}, only with an "
            f"EAGLE, EAGLE-3, single-module MTP, DFlash or DSpark drafter. Set {off} in "
            "--speculative-config."
        )
