"""What the platforms share. List `AccelPlatform` before vLLM's class in the bases."""

from typing import TYPE_CHECKING

from vllm.platforms.interface import Platform

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.compat import front_end as front_end_compat
from vllm_accel.compat import replayssm as replayssm_compat
from vllm_accel.compat.methods import register_method
from vllm_accel.compilation.sizes import apply_capture_plan, check_graph_limit
from vllm_accel.config.lookup import LOOKUP, LookupConfig
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.platform import relay
from vllm_accel.platform.failed import end_commands_with_one_line
from vllm_accel.platform.selection import add_device_flag

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.utils.argparse_utils import FlexibleArgumentParser

WORKER_CLASS = "vllm_accel.worker.v2.worker.AccelWorker"
SCHEDULER_CLASS = "vllm_accel.scheduling.scheduler.AutoDepthScheduler"
ASYNC_SCHEDULER_CLASS = "vllm_accel.scheduling.scheduler.AsyncAutoDepthScheduler"


class AccelPlatform(Platform):
    def __init__(self) -> None:
        super().__init__()
        register_method(LOOKUP, LookupConfig)

    @classmethod
    def runs_vllms_ngram_kernels(cls) -> bool:
        return cls.device_backend().capabilities.known_to_vllm

    @classmethod
    def device_backend(cls) -> DeviceBackend:
        raise NotImplementedError

    @classmethod
    def device_memory_bytes(cls) -> int:
        """Of one device. The front end asks, and must not open the device for it."""
        return int(cls.get_device_total_memory())

    @classmethod
    def limits_graphs(cls) -> bool:
        return cls.device_backend().capabilities.max_graphs is not None

    @classmethod
    def pre_register_and_update(cls, parser: "FlexibleArgumentParser | None" = None) -> None:
        # These modules need parts of vLLM that need a resolved platform.
        from vllm_accel.compat import processes as processes_compat
        from vllm_accel.config.arguments import (
            COMPILATION,
            check_arguments,
            check_compilation_flag,
        )
        from vllm_accel.config.requests import check_request
        from vllm_accel.config.speculation import build_speculation
        from vllm_accel.observability.metrics import publish

        super().pre_register_and_update(parser)
        front_end_compat.check_arguments_first(check_arguments)
        front_end_compat.keep_settings_beside_speculators()
        front_end_compat.build_speculation_with(build_speculation)
        front_end_compat.allow_beam_allowlists(WORKER_CLASS)
        front_end_compat.check_requests_last(check_request)
        front_end_compat.refuse_lost_adapters()
        front_end_compat.publish_with_log_stats(publish, WORKER_CLASS)
        front_end_compat.launch_engines_within(relay.receiving)
        processes_compat.end_children_with_parent()
        processes_compat.fail_when_the_engine_dies()
        if parser is not None:
            front_end_compat.read_config_after_equals()
            add_device_flag(parser)
            replayssm_compat.mark_given_flags(parser)
            front_end_compat.check_flag_first(parser, COMPILATION, check_compilation_flag)
            end_commands_with_one_line()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_accel.config.arguments import check_depth
        from vllm_accel.config.replayssm import apply_replayssm

        check_depth(vllm_config)
        apply_replayssm(vllm_config)
        super().apply_config_platform_defaults(vllm_config)
        apply_capture_plan(vllm_config, cls.device_backend().max_graphs(vllm_config))

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm_accel.config.lean import settle_lean_drafter

        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = WORKER_CLASS
        super().check_and_update_config(vllm_config)
        _keep_drafter_in_sleep(vllm_config)
        settle_lean_drafter(vllm_config)
        check_graph_limit(vllm_config, cls.device_backend().max_graphs(vllm_config))
        if _needs_our_scheduler(vllm_config):
            scheduling = vllm_config.scheduler_config
            scheduling.scheduler_cls = (
                ASYNC_SCHEDULER_CLASS if scheduling.async_scheduling else SCHEDULER_CLASS
            )


def _needs_our_scheduler(config: "VllmConfig") -> bool:
    options = SpeculationOptions.of(config)
    if options.auto_depth or options.tree_nodes or options.lookup_scope == "server":
        return True
    # For `scheduling.short_prompts`.
    return (
        config.scheduler_config.scheduler_cls is None
        and config.speculative_config is not None
        and config.model_config.is_hybrid
    )


def _keep_drafter_in_sleep(config: "VllmConfig") -> None:
    """Level-2 sleep discards weights for a reload to bring back, and that loads only the target."""
    model = config.model_config
    if config.speculative_config is None or model is None or not model.enable_sleep_mode:
        return
    patterns = model.sleep_preserve_parameter_names
    # Whoever names parts of the drafter sends the rest with each update.
    if not any(pattern.startswith("draft.") for pattern in patterns):
        model.sleep_preserve_parameter_names = [*patterns, "draft.*"]
