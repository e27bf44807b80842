"""Reads the capture plan and the gains from the configuration that `vllm serve` would build."""

from vllm.config import VllmConfig

from vllm_accel.backends.base import current_backend
from vllm_accel.backends.npu.ranks import hccl_mode_warning
from vllm_accel.compilation.sizes import (
    DOWNGRADE_HINT,
    describe_workload,
    plan_downgrade,
    settled_plan,
)
from vllm_accel.config.lookup import LOOKUP
from vllm_accel.config.options import SpeculationOptions, draft_depths
from vllm_accel.config.vllm_ascend import ignored_keys
from vllm_accel.doctor.blockers import CommandLine
from vllm_accel.doctor.gains import judge_gains
from vllm_accel.doctor.report import Check, Plan, Report, Verdict
from vllm_accel.doctor.suggestion import suggest_auto


def add_plan(report: Report, serve_arguments: list[str]) -> None:
    line = CommandLine(serve_arguments)
    for message in ignored_keys(line.args.additional_config):
        report.checks.append(Check("command line", "warning", message))
    if (config := line.engine_config()) is None:
        return  # only a device was named
    report.checks.append(Check("command line", "ok", "accepted; no weights were loaded"))
    if config.device_config.device_type == "npu" and (warning := hccl_mode_warning(config)):
        report.checks.append(Check("environment", "warning", warning))
    report.plan = plan = _read_plan(line.args.model, config)
    report.gains = judge_gains(config)
    report.suggestion = suggest_auto(line, config, report.gains)
    report.checks.append(_check_fast_path(report.gains[0]))
    if cause := plan_downgrade(config):
        message = f"{cause.capitalize()}. {DOWNGRADE_HINT}"
        report.checks.append(Check("capture plan", "warning", message))
    widest = max(plan.decode_requests, default=0)
    if (
        config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        and widest < plan.max_num_seqs
    ):
        message = f"Batches of {widest + 1} to {plan.max_num_seqs} requests have no full graph. "
        if line.gives_capture_sizes():
            message += "Leave the capture sizes out, raise them, or lower --max-num-seqs."
        else:
            message += (
                "Lower --max-num-seqs, or list them as decode_cudagraph_capture_request_sizes in "
                "--compilation-config, with --max-num-batched-tokens high enough to hold them."
            )
        report.checks.append(Check("capture plan", "warning", message))


def _check_fast_path(verdict: Verdict) -> Check:
    if verdict.state != "off":
        return Check(verdict.name, "ok", "No setting rules it out.")
    message = f"There is none {verdict.reason}. The engine would serve, with slower steps."
    return Check(verdict.name, "warning", message)


def _read_plan(model: str, config: VllmConfig) -> Plan:
    graphs, speculation = config.compilation_config, config.speculative_config
    mode = graphs.cudagraph_mode
    capture = settled_plan(config)
    drafter = None
    method = (speculation.custom_method or speculation.method) if speculation else None
    if speculation is not None and method != LOOKUP:
        options = SpeculationOptions.of(config)
        traits = {
            "eager": speculation.enforce_eager,
            "lean": options.lean_drafter,
            "with lookup": options.lookup,
        }
        drafter = ", ".join([str(speculation.model), *(name for name in traits if traits[name])])
    return Plan(
        model=model,
        graph_mode=mode.name,
        method=method,
        depths=draft_depths(config),
        drafter=drafter,
        max_num_seqs=config.scheduler_config.max_num_seqs,
        decode_requests=capture.decode_requests,
        max_decode_tokens=capture.max_decode_tokens,
        mixed_tokens=capture.mixed_tokens,
        graphs_at_most=capture.num_graphs(describe_workload(config)),
        graph_limit=current_backend().max_graphs(config),
    )
