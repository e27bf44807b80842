"""Which batches each role's graphs cover, said once at start-up."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm_accel.observability.counters import logger


@dataclass(frozen=True)
class Coverage:
    mode: str
    count: int
    max_requests: int  # in a full graph
    max_tokens: int  # in any graph


def log_coverage(roles: Mapping[str, Coverage], max_num_seqs: int) -> None:
    for role, graphs in roles.items():
        if not graphs.count:
            logger.info("vllm_accel: %s runs eagerly", role)
            continue
        logger.info(
            "vllm_accel: %s has %d %s graphs, for up to %d tokens",
            role,
            graphs.count,
            graphs.mode,
            graphs.max_tokens,
        )
        if 0 < graphs.max_requests < max_num_seqs:
            logger.warning(
                "vllm_accel: %s has no full graph for %d to %d requests, so those batches run "
                "slower. Raise decode_cudagraph_capture_request_sizes in --compilation-config "
                "(and --max-num-batched-tokens to hold them), or lower --max-num-seqs.",
                role,
                graphs.max_requests + 1,
                max_num_seqs,
            )
