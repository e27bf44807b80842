"""Builds the configuration of `vllm serve` in a process that poses as having an 80 GiB GPU."""

import logging
import os
import sys
import traceback
from copy import deepcopy
from dataclasses import dataclass, field
from types import ModuleType
from unittest.mock import patch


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


def stub_cuda_libraries():
    """Let vLLM's CUDA platform be imported with no driver."""
    import torch

    flash = ("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C")
    for library in ("_C_stable_libtorch", *flash):
        sys.modules[f"vllm.{library}"] = ModuleType(library)
    for op in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{op}", lambda capability: True)


def pose():
    global parser
    os.environ.update(VLLM_PLUGINS="", VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    os.environ.update(HF_HUB_OFFLINE="1")
    stub_cuda_libraries()

    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    from vllm_accel.platform.cuda import AccelCudaPlatform

    class Posed(AccelCudaPlatform):
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(8, 9))
        get_device_name = classmethod(lambda *_: "a posed GPU")
        get_device_total_memory = classmethod(lambda *_: 80 << 30)
        device_count = classmethod(lambda _: 8)
        is_cumem_allocator_available = classmethod(lambda _: True)
        import_kernels = classmethod(lambda _: None)

    vllm.platforms._current_platform = Posed()

    from vllm import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # vLLM would start a process, and import itself again, for each architecture.
    registry._run_in_subprocess = lambda inspect: inspect()
    parser = FlexibleArgumentParser()
    parser.add_argument("--config")
    AsyncEngineArgs.add_cli_args(parser)
    logging.getLogger("vllm.accel").addFilter(_Lines())


def switches():
    """Each flag of the engine that is on or off, set against its default."""
    return [
        action.option_strings[-1 if action.default else 0]
        for action in parser._actions
        if action.nargs == 0 and action.dest != "help" and len(action.option_strings) <= 2
    ]


def build(flags, variables):
    from huggingface_hub import constants
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    from vllm_accel.config.gains import Gain, Settings, obstacles
    from vllm_accel.config.options import SpeculationOptions, draft_depths
    from vllm_accel.errors import AccelError
    from vllm_accel.round.matching import verifies_by_matching

    _Lines.lines.clear()
    try:
        # The Hub's library read its variable when it was imported.
        cache = variables.get("HF_HUB_CACHE", constants.HF_HUB_CACHE)
        with patch.dict(os.environ, variables), patch.object(constants, "HF_HUB_CACHE", cache):
            # vLLM writes into the objects that are the parser's defaults.
            args = AsyncEngineArgs.from_cli_args(deepcopy(parser.parse_args(flags)))
            config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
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
