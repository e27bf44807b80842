"""The capture plan: which batch sizes get a graph. Pure arithmetic."""

from dataclasses import dataclass

from vllm_accel.config.options import MAX_VERIFIED_TOKENS
from vllm_accel.errors import AccelError

# Graphs keep the activations of their widest batch for good. At this budget an 8B model
# gets about 2,000 tokens, where a step is long enough to hide eager launches anyway. That
# is 1 GiB more than vLLM's default of 512 tokens takes.
ACTIVATION_BUDGET_BYTES = 1344 << 20
# A mixed step is a full decode batch plus a prompt chunk of about this many tokens.
PROMPT_TOKENS = 512
# Capture time grows with the number of sizes. Eight to a doubling pads by at most 12.5%.
SIZES_PER_DOUBLING = (8, 4, 2, 1)
# Below about 128 tokens a pass waits for the weights, so padding is free.
MIXED_MIN_STEP = 16
# The target, the drafter's two, and the round's inputs, four samplers and drafts.
GRAPHS_PER_DECODE_SIZE = 9
FEWER_GRAPHS = (
    'In --compilation-config, give fewer capture sizes or set "cudagraph_mode": "FULL_DECODE_ONLY".'
)


@dataclass(frozen=True)
class Workload:
    max_requests: int
    max_tokens: int  # in one step
    query_lens: tuple[int, ...]  # tokens of one decoding request, for each depth k: k + 1
    activation_bytes_per_token: int
    graphs_per_mixed_size: int  # 0 without piecewise graphs


@dataclass(frozen=True)
class CapturePlan:
    decode_requests: list[int]
    mixed_tokens: list[int]
    max_decode_tokens: int

    def num_graphs(self, workload: Workload) -> int:
        return (
            len(self.decode_requests) * len(workload.query_lens) * GRAPHS_PER_DECODE_SIZE
            + len(self.mixed_tokens) * workload.graphs_per_mixed_size
        )


def size_grid(limit: int, per_doubling: int, min_step: int = 1) -> list[int]:
    """Rising sizes from 1 that end exactly at `limit`."""
    sizes, size = [], 1
    while size < limit:
        sizes.append(size)
        doubling = 1 << (size.bit_length() - 1)
        size += min(doubling, max(min_step, doubling // per_doubling))
    return [*sizes, limit]


def plan_capture(
    workload: Workload,
    max_graphs: int | None = None,
    decode_requests: list[int] | None = None,
    mixed_tokens: list[int] | None = None,
) -> CapturePlan:
    """The finest plan within the budgets. Sizes that are given are kept as they are."""
    affordable = max(ACTIVATION_BUDGET_BYTES // workload.activation_bytes_per_token, PROMPT_TOKENS)
    token_limit = min(workload.max_tokens, affordable)
    request_limit = max(1, min(workload.max_requests, token_limit // min(workload.query_lens)))
    decode_limit = min(request_limit * max(workload.query_lens), token_limit)
    densities: tuple[int, ...] = SIZES_PER_DOUBLING
    min_step = 1
    if len(workload.query_lens) > 1:
        # Every depth is captured at every size, but wide batches draft less or not at all.
        decode_limit = min(decode_limit, max(request_limit, MAX_VERIFIED_TOKENS))
        densities, min_step = SIZES_PER_DOUBLING[1:], 2
    mixed_limit = min(token_limit, decode_limit + PROMPT_TOKENS)

    # Thin the mixed sizes first: each costs a graph a layer, and most steps are decodes.
    for decode_density in densities:
        for mixed_density in SIZES_PER_DOUBLING:
            plan = CapturePlan(
                size_grid(request_limit, decode_density, min_step)
                if decode_requests is None
                else decode_requests,
                size_grid(mixed_limit, mixed_density, MIXED_MIN_STEP)
                if mixed_tokens is None
                else mixed_tokens,
                decode_limit,
            )
            if max_graphs is None or plan.num_graphs(workload) <= max_graphs:
                return plan
    raise too_many_graphs(plan.num_graphs(workload), max_graphs)


def too_many_graphs(needed: int, max_graphs: int | None) -> AccelError:
    return AccelError(
        f"The capture plan needs {needed} graphs, and this device holds {max_graphs}. "
        + FEWER_GRAPHS
    )
