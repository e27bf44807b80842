"""A model runner's start-up table, and its answer to `accel_report`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Protocol

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_accel.config.options import MAX_VERIFIED_TOKENS, SpeculationOptions
from vllm_accel.drafters.lookup.lookup import Lookup
from vllm_accel.observability import startup
from vllm_accel.observability.counters import StepCounters
from vllm_accel.observability.coverage import CaptureCost, Coverage
from vllm_accel.scheduling.costs import CostTable
from vllm_accel.target.target import FusedTarget
from vllm_accel.worker.v2.managers import EagleDecodeGraphManager


class GraphOwner(Protocol):
    role: str
    capture_cost: CaptureCost

    def coverage(self) -> Coverage: ...


class Runner(Protocol):
    vllm_config: VllmConfig
    device: torch.device
    counters: StepCounters
    fused_target: FusedTarget
    graph_bytes: int
    round_costs: CostTable
    fallback_reason: str | None  # why no step can take the fast path

    @property
    def lookup(self) -> Lookup | None: ...

    @property
    def trees(self) -> object:
        """The parts for draft trees, or a string that says why there are none."""

    def graph_owners(self) -> Sequence[GraphOwner]: ...


def log_table(runner: Runner) -> None:
    config = runner.vllm_config
    # Under `auto` a wide batch gets at most one draft, which needs no decode step.
    auto = SpeculationOptions.of(config).auto_depth
    widest = {EagleDecodeGraphManager.role: MAX_VERIFIED_TOKENS // 3} if auto else {}
    roles = [
        startup.Role(each.role, each.coverage(), each.capture_cost, widest.get(each.role))
        for each in runner.graph_owners()
    ]
    name = torch.get_device_module(runner.device).get_device_name(runner.device.index)
    drafter, max_num_seqs = startup.describe_drafter(config), config.scheduler_config.max_num_seqs
    if config.speculative_config is not None:
        off = isinstance(runner.trees, str)
        drafter += f"\ndraft trees: {'off, ' * off}{runner.trees}"
    device = f"{runner.device} ({name})"
    startup.log_table(
        device, drafter, roles, max_num_seqs, runner.fallback_reason, runner.fused_target.describe()
    )


def describe(runner: Runner) -> dict[str, Any]:
    return {
        "device": current_platform.device_type,
        **runner.counters.as_dict(),
        "graphs": {each.role: asdict(each.coverage()) for each in runner.graph_owners()},
        "fused_target": runner.fused_target.report(),
        "graph_bytes": runner.graph_bytes,
        **({"draft_sources": runner.lookup.counts()} if runner.lookup else {}),
        "round_costs": list(runner.round_costs.items()),
    }
