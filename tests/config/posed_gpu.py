"""Builds the configuration of `vllm serve` in a process that poses as having an 80 GiB GPU."""

import gc
import logging
import os
import traceback
from copy import deepcopy
from dataclasses import dataclass, field
from unittest.mock import patch

from vllm_accel.compat.posed_gpu import pose_as_gpu
from vllm_accel.platform.selection import DEVICES

ADA = (8, 9)


@dataclass
class Outcome:
    error: str | None = None
    ours: bool = False  # the error is an AccelError
    method: str | None = None
    depths: list[int] = field(default_factory=list)
    facts: dict = field(default_factory=dict)
    log: str = ""


class _Lines(logging.Filter):
    lines = []

    def filter(self, record):
        self.lines.append(record.getMessage())
        return True


def pose():
    global parser
    os.environ.update(VLLM_PLUGINS="", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(HF_HUB_OFFLINE="1")
    pose_as_gpu(DEVICES["cuda"].platform, "a posed GPU", ADA, memory_bytes=80 << 30, count=8)

    from vllm import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # vLLM would start a process, and import itself again, for each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    parser = FlexibleArgumentParser()
    parser.add_argument("--config")
    AsyncEngineArgs.add_cli_args(parser)
    logging.getLogger("vllm.accel").addFilter(_Lines())
    gc.freeze()  # Each full collection would walk all that the imports made.


def switches():
    """Each flag of the engine that is on or off, set against its default."""
    return [
        action.option_strings[-1 if action.default else 0]
        for action in parser._actions
        if action.nargs == 0 and action.dest != "help" and len(action.option_strings) <= 2
    ]


def engine_config(flags):
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    # vLLM writes into the objects that are the parser's defaults.
    args = AsyncEngineArgs.from_cli_args(deepcopy(parser.parse_args(flags)))
    return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


def examine(flags, capability=ADA):
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    from vllm_accel.doctor.dry_run import _checking
    from vllm_accel.doctor.plan import add_plan
    from vllm_accel.doctor.report import Report

    report, answer = Report(), DeviceCapability(*capability)
    with (
        patch.object(type(current_platform), "get_device_capability", return_value=answer),
        _checking(report, "command line", ""),
    ):
        add_plan(report, flags)
    return report


def build(flags, variables):
    from huggingface_hub import constants

    from vllm_accel.config.gains import Gain, Settings, obstacles
    from vllm_accel.config.options import SpeculationOptions, draft_depths
    from vllm_accel.errors import AccelError
    from vllm_accel.round.matching import verifies_by_matching

    _Lines.lines.clear()
    try:
        # The Hub's library read its variable when it was imported.
        cache = variables.get("HF_HUB_CACHE", constants.HF_HUB_CACHE)
        with patch.dict(os.environ, variables), patch.object(constants, "HF_HUB_CACHE", cache):
            config = engine_config(flags)
    except (Exception, SystemExit) as error:
        ours = isinstance(error, AccelError)
        return Outcome(str(error) if ours else traceback.format_exc(limit=-4), ours)
    speculation = config.speculative_config
    draft = speculation and speculation.draft_model_config
    facts = {
        "options": SpeculationOptions.of(config),
        "matching": verifies_by_matching(config),
        "model": config.model_config.model,
        "max_model_len": config.model_config.max_model_len,
        "max_num_seqs": config.scheduler_config.max_num_seqs,
        "replayssm": config.cache_config.use_replayssm and config.cache_config.replayssm_buffer_len,
        "kept_in_sleep": config.model_config.sleep_preserve_parameter_names,
        "obstacles": {
            feature.name: " ".join(str(each.name) for each in feature.rules_out)
            for gain in Gain
            for feature in obstacles(gain, Settings.of(config))
        },
        "drafter": draft and draft.hf_config.to_dict(),
    }
    method = speculation and (speculation.custom_method or speculation.method)
    return Outcome(None, False, method, draft_depths(config), facts, "\n".join(_Lines.lines))


def pages(flags, ceiling, ring):
    """One layer's recurrent state in bytes: as the capacity rule has it, and as vLLM does."""
    from vllm import AsyncEngineArgs
    from vllm.model_executor.models.qwen3_5 import Qwen3_5ForConditionalGeneration as Model
    from vllm.v1.kv_cache_interface import MambaSpec

    from vllm_accel.config.capacity import _state_bytes

    args, config = (
        AsyncEngineArgs.from_cli_args(deepcopy(parser.parse_args(flags))),
        engine_config(flags),
    )
    spec = MambaSpec(
        shapes=Model.get_mamba_state_shape_from_config(config),
        dtypes=Model.get_mamba_state_dtype_from_config(config),
        block_size=1,
    )
    ours = _state_bytes(args, config.model_config, config.parallel_config, ceiling, ring)
    return ours, spec.page_size_bytes
