"""What our model runner holds. The modules that build its parts and report on it read this."""

from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.kv_connector import KVConnector
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_accel.backends.base import current_backend
from vllm_accel.compilation.manager import GraphContext
from vllm_accel.config.gains import GRAPHS_OFF, Feature
from vllm_accel.drafters.lookup.lookup import Lookup
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.metrics import Increments
from vllm_accel.round.host_lengths import HostLengths
from vllm_accel.round.round import Round
from vllm_accel.round.trees import Trees
from vllm_accel.scheduling.costs import CostTable
from vllm_accel.target.target import FusedTarget
from vllm_accel.worker.v2.managers import TargetGraphManager
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator
from vllm_accel.worker.v2.spec_decode.build import build_speculator


class RunnerState(GPUModelRunner):
    cudagraph_manager: TargetGraphManager
    speculator: Any
    rejection_sampler: RejectionSampler | None
    kv_connector: KVConnector

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        super().__init__(vllm_config, device)
        self.counters = StepCounters()
        self._increments = Increments()
        self.lengths = HostLengths(self.max_num_reqs, self.max_model_len, self.counters.host_wait)
        self.context = GraphContext(current_backend(), self.lengths)
        self.needs_host_lengths = self.context.backend.needs_host_lengths(vllm_config)
        self.fused_target = FusedTarget(self.context.backend)
        self.round: Round | None = None
        self.fast_path_obstacle: Feature | None = GRAPHS_OFF  # until they are captured
        self.trees: Trees | None = None
        self.successors_status = "off, not asked for"
        self.graph_bytes = 0
        self.idle_depth: int | None = None  # under `auto`, as the data-parallel ranks agreed
        self.round_costs: CostTable = {}
        self._costs_unsent = False
        self.speculator = build_speculator(
            self.speculator, vllm_config, device, self.req_states, self.context, self.counters
        )
        is_ours = isinstance(self.speculator, AccelSpeculator)
        self.accel_speculator: AccelSpeculator | None = self.speculator if is_ours else None

    @property
    def lookup(self) -> Lookup | None:
        return self.accel_speculator.lookup if self.accel_speculator else None
