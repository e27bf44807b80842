"""What a model runner says of itself: the start-up table, and `accel_report`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms import current_platform

from vllm_accel.compilation.manager import RoleGraphManager
from vllm_accel.config.options import MAX_VERIFIED_TOKENS, SpeculationOptions
from vllm_accel.observability import startup
from vllm_accel.worker.v2.managers import EagleDecodeGraphManager
from vllm_accel.worker.v2.round.graph import RoundGraph
from vllm_accel.worker.v2.spec_decode.speculator import AccelSpeculator

if TYPE_CHECKING:
    from vllm_accel.worker.v2.model_runner import AccelModelRunner


def log_table(runner: "AccelModelRunner") -> None:
    if runner.round is None:
        startup.note_no_round(runner.round_obstacle)
    # Under `auto` a wide batch gets at most one draft, which needs no decode step.
    auto = SpeculationOptions.of(runner.vllm_config).auto_depth
    widest = {EagleDecodeGraphManager.role: MAX_VERIFIED_TOKENS // 3} if auto else {}
    roles = [
        startup.Role(each.role, each.coverage(), each.capture_cost, widest.get(each.role))
        for each in _graph_owners(runner)
    ]
    name = torch.get_device_module(runner.device).get_device_name(runner.device.index)
    drafter = startup.describe_drafter(runner.vllm_config)
    startup.log_table(f"{runner.device} ({name})", drafter, roles, runner.max_num_reqs)


def describe(runner: "AccelModelRunner") -> dict[str, Any]:
    return {
        "device": current_platform.device_type,
        **runner.counters.as_dict(),
        "graphs": {each.role: asdict(each.coverage()) for each in _graph_owners(runner)},
        "graph_bytes": runner.graph_bytes,
        **({"draft_sources": runner.lookup.counts()} if runner.lookup else {}),
        "round_costs": list(runner.round_costs.items()),
    }


def _graph_owners(runner: "AccelModelRunner") -> list[RoleGraphManager | RoundGraph]:
    owners: list[RoleGraphManager | RoundGraph] = [runner.cudagraph_manager]
    if isinstance(runner.speculator, AccelSpeculator):
        owners.append(runner.speculator.prefill_cudagraph_manager)
        if runner.num_speculative_steps > 1:
            owners.append(runner.speculator.decode_cudagraph_manager)
    if runner.round:
        owners.append(runner.round)
    return owners
