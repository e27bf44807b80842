"""The worker of both devices: vLLM's own, with our model runner."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.platforms.interface import set_assigned_physical_gpu_ids
from vllm.utils.mem_utils import MemorySnapshot, format_gib
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.executor.abstract import SLEEP_TAGS
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.utils import request_memory
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_accel.backends.base import current_backend
from vllm_accel.compat import calls as calls_compat
from vllm_accel.compat import drafters as drafters_compat
from vllm_accel.compat import engine_core as engine_core_compat
from vllm_accel.compat import worker as worker_compat
from vllm_accel.compilation.shortage import shortage_explained
from vllm_accel.compilation.sizes import max_captured_all_reduces
from vllm_accel.config.drafter_checks import layout_of
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.logger import logger
from vllm_accel.observability.metrics import Sample
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.platform import relay

if TYPE_CHECKING:
    from vllm_accel.worker.v2.model_runner import AccelModelRunner


class AccelWorker(Worker):
    local_rank: int
    device: torch.device
    model_runner: "AccelModelRunner"  # except in an encoder-only engine, which keeps vLLM's
    called_since_last_step = False

    def __init__(
        self,
        vllm_config: VllmConfig,
        local_rank: int,
        rank: int,
        distributed_init_method: str,
        is_driver_worker: bool = False,
    ) -> None:
        relay.send_logged_errors()
        self.backend = current_backend()
        self.backend.set_up_process()
        super().__init__(vllm_config, local_rank, rank, distributed_init_method, is_driver_worker)
        # Some counts are on the device, and reading unmapped memory is a CUDA error.
        self._sleeping_tags: set[str] = set()
        self._report_before_sleep: dict[str, Any] = {}
        calls_compat.note_calls_outside_steps(_note_call)
        engine_core_compat.send_first_tokens_first()

    def _validate_profiler_config(self) -> None:
        """vLLM has profilers for the devices that it knows, and uses any that a worker has."""
        if self.backend.capabilities.known_to_vllm:
            super()._validate_profiler_config()
        elif self.profiler_config.profiler is not None:
            self.profiler = self.backend.new_profiler(self.profiler_config)

    def init_device(self) -> None:
        if self.backend.capabilities.known_to_vllm:
            with worker_compat.all_reduce_slots_for(max_captured_all_reduces(self.vllm_config)):
                super().init_device()
            return
        # Where vLLM assigns devices, it gives each data-parallel rank a list of its own.
        if (assigned := self.parallel_config.assigned_physical_gpu_ids) is not None:
            set_assigned_physical_gpu_ids(assigned)
        else:
            self.local_rank = self.parallel_config.get_local_gpu_index(self.local_rank)
        index = current_platform.logical_device_id_to_visible_device_id(self.local_rank)
        self.device = self.backend.open_device(index)
        self.backend.set_up_worker(self.vllm_config, self.device)
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        worker_compat.place_groups_on(self.device)
        set_random_seed(self.model_config.seed)
        self.init_snapshot = MemorySnapshot(device=self.device)
        self.requested_memory = request_memory(self.init_snapshot, self.cache_config)
        self._init_workspace_and_model_runner()

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[Any]:
        if self.backend.capabilities.known_to_vllm:
            return super()._maybe_get_memory_pool_context(tag)
        # The pools exist for sleep mode, which needs an allocator that vLLM has.
        return nullcontext()

    def _make_model_runner(self) -> GPUModelRunner:
        if self.vllm_config.is_mm_encoder_only:
            return super()._make_model_runner()
        # The runner's modules may bind names that `set_up_process` replaces.
        from vllm_accel.worker.v2.model_runner import AccelModelRunner

        return AccelModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if (speculation := self.speculative_config) and layout_of(speculation):
            drafters_compat.load_as_published(speculation.draft_model_config)
        super().load_model(load_dummy_weights=load_dummy_weights)
        worker_compat.clear_deep_stack_in_graphs(self.get_model())

    def determine_available_memory(self) -> int:
        with shortage_explained("profiling the widest batch", self.backend.capabilities):
            available = self._without_graph_memory(super().determine_available_memory())
            return self._within_attention_limit(available)

    def _within_attention_limit(self, available: int) -> int:
        """A model with few attention layers may have more memory than they can address."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes or cache.num_gpu_blocks_override:
            return available
        layers = self.model_runner.get_kv_cache_layer_configs()
        limit = self.backend.max_cache_bytes(self.vllm_config, layers)
        if limit is None or available <= limit:
            return available
        note_downgrade(
            f"the KV cache takes {format_gib(limit)} of {format_gib(available)} free GiB, "
            "because attention can address no more for this model",
            "Lower --gpu-memory-utilization to leave the rest to other programs.",
        )
        return limit

    def _without_graph_memory(self, available: int) -> int:
        """vLLM makes room for the graphs only on a device that it knows."""
        if (
            self.backend.capabilities.known_to_vllm
            or self.cache_config.kv_cache_memory_bytes
            or not envs.VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS
        ):
            return available
        with torch.inference_mode():
            graph_bytes = self.model_runner.profile_cudagraph_memory()
        self.cudagraph_memory_estimate = graph_bytes
        self.peak_activation_memory += graph_bytes
        self.available_kv_cache_memory_bytes -= graph_bytes
        if graph_bytes:
            logger.info(
                "vllm_accel: graphs take %s GiB of the memory available for the KV cache",
                format_gib(graph_bytes),
            )
        return available - graph_bytes

    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        doing = "allocating the KV cache"
        with shortage_explained(doing, self.backend.capabilities, self.cache_config):
            super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        doing = "warming up and capturing graphs"
        with shortage_explained(doing, self.backend.capabilities, self.cache_config):
            times = super().compile_or_warm_up_model()
        if not self.vllm_config.is_mm_encoder_only:
            self.model_runner.finish_warm_up()
        return times

    def _maybe_activate_jit_monitor(self) -> None:
        """vLLM's last call of its warm-up, after graph capture."""
        from vllm_accel.worker.v2.warmup.cases import warm_up
        from vllm_accel.worker.v2.warmup.successors import fill_successors

        config = self.vllm_config
        generates = config.model_config.runner_type == "generate" and not config.is_mm_encoder_only
        runner = self.model_runner
        if generates and SpeculationOptions.of(config).successors:
            runner.successors_status = fill_successors(self, runner)
        if config.kernel_config.enable_jit_warmup and generates:
            warm_up(self, runner)
        if find_spec("triton.knobs"):
            super()._maybe_activate_jit_monitor()
        else:  # triton-ascend 3.2
            logger.warning("vllm_accel: this Triton has no hook for vLLM's JIT monitor.")

    def reload_weights(
        self,
        weights_iterator: Iterable[tuple[str, torch.Tensor]] | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        self.backend.check_reload(self.vllm_config)
        super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)

    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        """A batch that repeats skips vLLM's bookkeeping, which any other call may have outdated."""
        if self.called_since_last_step:
            self.called_since_last_step = False
            if not self.vllm_config.is_mm_encoder_only:
                self.model_runner.release_batch()
        return super().execute_model(scheduler_output)

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        if self._weight_update_is_draft:  # vLLM tells the runner of the target's updates only
            self.model_runner.refresh_lean_drafter()

    def sleep(self, level: int = 1) -> None:
        if not self.vllm_config.is_mm_encoder_only:
            self._report_before_sleep = self.accel_report()
        self._sleeping_tags = set(SLEEP_TAGS)
        super().sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        super().wake_up(tags)
        self._sleeping_tags -= set(tags or SLEEP_TAGS)

    def accel_set_idle_depth(self, depth: int) -> None:
        """How deep this rank's dummy batches draft. Only the engine core may call it."""
        self.model_runner.idle_depth = depth

    def accel_report(self) -> dict[str, Any]:
        """What ran from graphs and what did not. Call it through `collective_rpc`."""
        if self._sleeping_tags:
            return self._report_before_sleep
        return self.model_runner.report()

    def accel_metrics(self) -> tuple[int, list[Sample], tuple[int, int]]:
        """This engine's index, new counts and decode steps. Only the front end may call it."""
        engine, runner = self.parallel_config.data_parallel_index, self.model_runner
        if self.vllm_config.is_mm_encoder_only:
            return engine, [], (0, 0)
        samples = [] if self._sleeping_tags else runner.take_metrics()
        return engine, samples, runner.counters.decode_steps()


def _note_call(worker: object) -> None:
    # The batch is not dropped at once, because a call may come between the two halves of a round.
    if isinstance(worker, AccelWorker):
        worker.called_since_last_step = True
