"""A model runner's start-up table, and its answer to `accel_report`."""

from dataclasses import asdict
from typing import Any

import torch
from vllm.platforms import current_platform

from vllm_accel.compilation.manager import RoleGraphManager
from vllm_accel.config.lookup import LOOKUP
from vllm_accel.config.options import MAX_VERIFIED_TOKENS, SpeculationOptions
from vllm_accel.observability import startup
from vllm_accel.round.capture import RoundGraphs
from vllm_accel.target.drafter import FusedDrafter
from vllm_accel.worker.v2.managers import EagleDecodeGraphManager
from vllm_accel.worker.v2.runner_state import RunnerState
from vllm_accel.worker.v2.spec_decode.build import graph_managers
from vllm_accel.worker.v2.tree_support import why_no_trees


def _graph_owners(runner: RunnerState) -> list[RoleGraphManager | RoundGraphs]:
    managers = [runner.cudagraph_manager, *graph_managers(runner.speculator)]
    return [*managers, runner.round.graphs] if runner.round else [*managers]


def _fused_drafter(runner: RunnerState) -> FusedDrafter | None:
    return runner.accel_speculator.fused if runner.accel_speculator else None


def log_table(runner: RunnerState) -> None:
    config = runner.vllm_config
    if runner.round and (feature := runner.round.planner.eager_sampler_reason):
        startup.note_downgrade(
            f"the fast path runs vLLM's sampler eagerly, for {feature}",
            "Serve without that feature, if you can.",
        )
    asked_for_trees = (
        SpeculationOptions.of(config).tree_nodes or 0
    ) > config.num_speculative_tokens
    if asked_for_trees and runner.trees is None:
        startup.note_downgrade(
            f"no draft trees: {why_no_trees(runner)}",
            'Remove "tree_nodes" from --speculative-config.',
        )
    # Under `auto` a wide batch gets at most one draft, which needs no decode step.
    auto = SpeculationOptions.of(config).auto_depth
    widest = {EagleDecodeGraphManager.role: MAX_VERIFIED_TOKENS // 3} if auto else {}
    roles = [
        startup.Role(each.role, each.coverage(), each.capture_cost, widest.get(each.role))
        for each in _graph_owners(runner)
    ]
    name = torch.get_device_module(runner.device).get_device_name(runner.device.index)
    drafter, max_num_seqs = startup.describe_drafter(config), config.scheduler_config.max_num_seqs
    if config.speculative_config is not None:
        if config.speculative_config.custom_method == LOOKUP:
            drafter += f"\nsuccessors: {runner.successors_status}"
        if fused := _fused_drafter(runner):
            drafter += f"\n{fused.name}: {fused.describe()}"
        drafter += f"\ndraft trees: {runner.trees or f'off, {why_no_trees(runner)}'}"
    device = f"{runner.device} ({name})"
    startup.log_table(
        device,
        drafter,
        roles,
        max_num_seqs,
        runner.fast_path_obstacle,
        runner.fused_target.describe(),
    )


def describe(runner: RunnerState) -> dict[str, Any]:
    return {
        "device": current_platform.device_type,
        **runner.counters.as_dict(),
        "graphs": {each.role: asdict(each.coverage()) for each in _graph_owners(runner)},
        "fused_target": runner.fused_target.report(),
        **({"fused_drafter": fused.report()} if (fused := _fused_drafter(runner)) else {}),
        "graph_bytes": runner.graph_bytes,
        **({"draft_sources": runner.lookup.counts()} if runner.lookup else {}),
        "round_costs": list(runner.round_costs.items()),
    }
