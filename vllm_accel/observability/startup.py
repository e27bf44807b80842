"""The start-up table: what was captured, and what runs slower than it could."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tabulate import tabulate
from vllm.config import VllmConfig

from vllm_accel.config.gains import ALLOW_GRAPHS, Feature
from vllm_accel.config.lookup import LOOKUP
from vllm_accel.config.options import SpeculationOptions, draft_depths
from vllm_accel.logger import logger
from vllm_accel.observability.coverage import CaptureCost, Coverage

_HEADERS = ("role", "mode", "graphs", "requests", "tokens", "memory", "capture")
_MORE_SIZES_HINT = (
    "Raise decode_cudagraph_capture_request_sizes in --compilation-config (and "
    "--max-num-batched-tokens to hold them), or lower --max-num-seqs."
)
# `round` is a public label of the metrics, so only the table renames it.
_ROLE_NAMES = {"round": "fast path"}

# From cause to hint. The parts of a worker add to it as they start, and the table empties it.
_downgrades: dict[str, str] = {}


class Role(NamedTuple):
    name: str
    graphs: Coverage
    cost: CaptureCost
    # The widest batch that can need this role, if not every batch can.
    widest: int | None = None


def note_downgrade(cause: str, hint: str) -> None:
    _downgrades[cause] = hint


def describe_drafter(config: VllmConfig) -> str:
    if config.speculative_config is None:
        return "none"
    options, depths = SpeculationOptions.of(config), "/".join(map(str, draft_depths(config)))
    method = config.speculative_config.custom_method or config.speculative_config.method
    parts = ["lookup alone" if method == LOOKUP else str(method), f"depth {depths}"]
    if options.lean_drafter:
        parts.append("lean")
    if options.lookup and method != LOOKUP:
        parts.append("lookup")
    if options.lookup_scope == "server":
        parts.append("draws on earlier replies")
    if options.replayssm_buffer_len:
        parts.append("ReplaySSM")
    return ", ".join(parts)


def log_table(
    device: str,
    drafter: str,
    roles: Sequence[Role],
    max_num_seqs: int,
    fast_path_obstacle: Feature | None,
    fused: str = "off",
) -> None:
    roles = [role._replace(name=_ROLE_NAMES.get(role.name, role.name)) for role in roles]
    causes = defaultdict(list)
    for cause, hint in (*_missing_graphs(roles, max_num_seqs), *_downgrades.items()):
        causes[hint].append(cause)
    _downgrades.clear()
    lines = [
        f"device: {device}",
        f"drafter: {drafter}",
        *_fast_path(fast_path_obstacle),
        f"fused target pass: {fused}",
    ]
    lines.append(tabulate(map(_row, roles), _HEADERS))
    for hint, alike in causes.items():
        lines += [*(f"downgrade: {cause}" for cause in alike), f"  hint: {hint}"]
    level = logging.WARNING if causes or fast_path_obstacle else logging.INFO
    if level == logging.INFO:
        lines.append("no downgrades")
    logger.log(level, "vllm_accel: ready\n%s", "\n".join(lines))


def _fast_path(obstacle: Feature | None) -> list[str]:
    if obstacle is None:
        return ["fast path: on"]
    return [f"fast path: off ({obstacle.name})", f"  hint: {obstacle.cure}"]


def _row(role: Role) -> tuple[object, ...]:
    name, graphs, cost, _ = role
    return (
        name,
        graphs.mode if graphs.count else "eager",
        graphs.count,
        *(f"1-{most}" if most else "-" for most in (graphs.max_requests, graphs.max_tokens)),
        f"{cost.num_bytes / 2**20:.0f} MiB",
        f"{cost.seconds:.1f} s",
    )


def _missing_graphs(roles: Sequence[Role], max_num_seqs: int) -> Iterator[tuple[str, str]]:
    for name, graphs, _, widest in roles:
        needed = min(max_num_seqs, widest or max_num_seqs)
        if not graphs.count:
            yield f"{name} runs eagerly", ALLOW_GRAPHS
        elif 0 < graphs.max_requests < needed:
            missing = f"{graphs.max_requests + 1} to {needed}"
            yield f"{name} has no full graph for {missing} requests", _MORE_SIZES_HINT
