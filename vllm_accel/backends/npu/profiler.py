"""`--profiler-config '{"profiler": "torch"}'` on torch_npu's profiler."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch_npu import profiler
from vllm.config import ProfilerConfig
from vllm.profiler.wrapper import WorkerProfiler

from vllm_accel.logger import logger

_ACTIVITIES = {"CPU": profiler.ProfilerActivity.CPU, "PrivateUse1": profiler.ProfilerActivity.NPU}


class NpuProfiler(WorkerProfiler):
    def __init__(self, config: ProfilerConfig) -> None:
        super().__init__(config)
        self._config = config
        self._name: str | None = None
        self._overrides: dict[str, Any] = {}
        self._idle_steps = config.wait_iterations + config.warmup_iterations

    def set_output_name(self, worker_name: str) -> None:
        self._name = worker_name

    def set_profiler_kwargs(self, profiler_kwargs: dict[str, Any] | None) -> None:
        self._overrides = profiler_kwargs or {}

    def _start(self) -> None:
        config, schedule = self._config, None
        if self._idle_steps:
            schedule = profiler.schedule(
                wait=config.wait_iterations,
                warmup=config.warmup_iterations,
                active=config.active_iterations,
                repeat=1,
            )
        options = {
            "activities": [_ACTIVITIES[x] for x in config.torch_profiler_activities or _ACTIVITIES],
            "schedule": schedule,
            "record_shapes": config.torch_profiler_record_shapes,
            "profile_memory": config.torch_profiler_with_memory,
            "with_flops": config.torch_profiler_with_flops,
            # torch_npu's `with_stack` slows a step down many times over.
            "with_modules": config.torch_profiler_with_stack,
            # This level adds each operator's details, and the collectives.
            "experimental_config": profiler._ExperimentalConfig(
                profiler_level=profiler.ProfilerLevel.Level1
            ),
            # Parsing takes minutes, and torch_npu refuses it in a daemon, as a worker may be.
            "on_trace_ready": profiler.tensorboard_trace_handler(
                config.torch_profiler_dir, self._name, analyse_flag=False
            ),
        }
        self._profile = profiler.profile(**options | self._overrides)
        self._profile.start()

    def _profiler_step(self) -> bool:
        """Whether this step is recorded."""
        if not self._idle_steps:
            return True
        self._profile.step()
        return bool(self._profile.step_num >= self._idle_steps)

    def _stop(self) -> None:
        self._profile.stop()
        logger.info(
            "vllm_accel: to parse the trace, call torch_npu.profiler.profiler.analyse(%r)",
            self._config.torch_profiler_dir,
        )

    def annotate_context_manager(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name)
