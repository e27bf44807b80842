"""The capture plan: which batch sizes get a graph. Pure arithmetic."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm_accel.config.options import MAX_VERIFIED_TOKENS
from vllm_accel.errors import AccelError

# Graphs never free the activations of their widest batch. This budget gives an 8B model about
# 2,000 tokens, and a wider step is long enough to hide eager launches.
ACTIVATION_BUDGET_BYTES = 1344 << 20
# A mixed step is a full decode batch plus a prompt chunk of about this many tokens.
PROMPT_TOKENS = 512
# Up to this many tokens, a slow host launches an 8B model's eager step more slowly than a GPU runs
# it. So mixed steps get graphs up to here, on a device with no limit on graphs.
LONG_PROMPT_TOKENS = 2048
# Such a step is bound by compute and pays for every padding token, so its sizes are close.
LONG_PROMPT_STEP = 64
# Capture time grows with the number of sizes. Eight to a doubling pads by at most 12.5%.
SIZES_PER_DOUBLING = (8, 4, 2, 1)
MIXED_MIN_STEP = 16
# A narrower pass takes as long as reading the weights, so its padding is free.
FREE_PADDING_TOKENS = 128
# The target, draft prefill, draft decode, and the round's inputs, four verify graphs and draft.
GRAPHS_PER_DECODE_SIZE = 9
# The target and the verify graphs are captured again for each count of active LoRA adapters.
GRAPHS_PER_LORA_CASE = 5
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
    full_graphs: bool = True
    lora_cases: int = 0  # the counts of active adapters that get graphs, besides none
    long_prompts: bool = False


@dataclass(frozen=True)
class CapturePlan:
    decode_requests: list[int]
    mixed_tokens: list[int]
    max_decode_tokens: int
    downgrade: str = ""  # which steps the limit on graphs left without one

    def num_decode_shapes(self, workload: Workload) -> int:
        # For each query length, vLLM stops at the first size that reaches the token limit.
        sizes = self.decode_requests if workload.full_graphs else []
        return sum(
            min(len(sizes), 1 + bisect_left(sizes, self.max_decode_tokens // query_len))
            for query_len in workload.query_lens
        )

    def num_graphs(self, workload: Workload) -> int:
        shapes = self.num_decode_shapes(workload)
        mixed = len(self.mixed_tokens) * workload.graphs_per_mixed_size
        with_lora = shapes * GRAPHS_PER_LORA_CASE + mixed
        return shapes * GRAPHS_PER_DECODE_SIZE + mixed + workload.lora_cases * with_lora


def size_grid(limit: int, per_doubling: int, min_step: int = 1) -> list[int]:
    """Rising sizes from 1 that end exactly at `limit`."""
    sizes, size = [], 1
    while size < limit:
        sizes.append(size)
        doubling = 1 << (size.bit_length() - 1)
        size += min(doubling, max(min_step, doubling // per_doubling))
    return [*sizes, limit]


def long_prompt_grid(limit: int = LONG_PROMPT_TOKENS) -> list[int]:
    even = range(LONG_PROMPT_STEP, min(limit, LONG_PROMPT_TOKENS), LONG_PROMPT_STEP)
    return sorted({*size_grid(limit, SIZES_PER_DOUBLING[0], MIXED_MIN_STEP), *even})


def sparsest_grid(limit: int) -> list[int]:
    """The fewest sizes with which less than a third of any graph is padding."""
    sizes = [limit]
    while sizes[-1] > 1:
        sizes.append(2 * sizes[-1] // 3)
    return sizes[::-1]


def plan_capture(
    workload: Workload,
    max_graphs: int | None = None,
    decode_requests: list[int] | None = None,
    mixed_tokens: list[int] | None = None,
    max_decode_tokens: int | None = None,
) -> CapturePlan:
    """The best plan within the budgets. Given sizes are kept, and are an error if too many."""
    if decode_requests is not None:
        decode_requests = sorted(set(decode_requests))
    given: dict[str, Any] = {
        "decode_requests": decode_requests,
        "mixed_tokens": mixed_tokens,
        "max_decode_tokens": max_decode_tokens,
    }
    given = {name: value for name, value in given.items() if value is not None}
    plans = [replace(plan, **given) for plan in _plans(workload)]
    for plan in plans:
        if max_graphs is None or plan.num_graphs(workload) <= max_graphs:
            return replace(plan, downgrade=_describe_loss(workload, plans[0], plan))
    raise too_many_graphs(plan.num_graphs(workload), max_graphs)


def _plans(workload: Workload) -> Iterator[CapturePlan]:
    """From the best plan to the smallest. Decode graphs serve most steps, so are dropped last."""
    affordable = max(ACTIVATION_BUDGET_BYTES // workload.activation_bytes_per_token, PROMPT_TOKENS)
    token_limit = min(workload.max_tokens, affordable)
    request_limit = max(1, min(workload.max_requests, token_limit // min(workload.query_lens)))
    decode_limit = min(request_limit * max(workload.query_lens), token_limit)
    # One size to a doubling would pad a decode batch by up to a half.
    densities: tuple[int, ...] = SIZES_PER_DOUBLING[:-1]
    min_step = 1
    if len(workload.query_lens) > 1:
        # Every depth is captured at every size, but wide batches draft less or not at all.
        decode_limit = min(decode_limit, max(request_limit, MAX_VERIFIED_TOKENS))
        densities, min_step = SIZES_PER_DOUBLING[1:-1], 2
    decode_grids = [size_grid(request_limit, density, min_step) for density in densities]
    decode_grids.append(sparsest_grid(request_limit))

    mixed_limit = min(token_limit, decode_limit + PROMPT_TOKENS)
    mixed_grids = [size_grid(mixed_limit, each, MIXED_MIN_STEP) for each in SIZES_PER_DOUBLING]
    if workload.long_prompts:
        mixed_grids[0] = long_prompt_grid(max(mixed_limit, min(token_limit, LONG_PROMPT_TOKENS)))
    fewest = [size for size in mixed_grids[-1] if size >= min(FREE_PADDING_TOKENS, mixed_limit)]
    # A mixed size costs a graph for each layer, so the mixed sizes are thinned first.
    for decode in decode_grids:
        for mixed in (*mixed_grids, fewest):
            yield CapturePlan(decode, mixed, decode_limit)
    # Then drop the widest mixed sizes, whose steps are long enough to hide eager launches.
    for count in range(len(fewest) - 1, 0, -1):
        yield CapturePlan(decode_grids[-1], fewest[:count], decode_limit)
    for decode in decode_grids:
        yield CapturePlan(decode, [], decode_limit)

    # Last, drop the deep drafts of wide batches, and then the wide batches themselves.
    undrafted = request_limit * min(workload.query_lens)
    while decode_limit > undrafted:
        decode_limit = max(undrafted, decode_limit // 2)
        yield CapturePlan(decode_grids[-1], [], decode_limit)
    for count in range(len(decode_grids[-1]) - 1, 0, -1):
        yield CapturePlan(decode_grids[-1][:count], [], decode_limit)


def _describe_loss(workload: Workload, best: CapturePlan, plan: CapturePlan) -> str:
    losses = []
    tokens = max(plan.mixed_tokens, default=0)
    if workload.graphs_per_mixed_size and tokens < max(best.mixed_tokens, default=0):
        steps = f"mixed steps of over {tokens} tokens" if tokens else "steps with a prompt"
        losses.append(f"{steps} run eagerly")
    if plan.max_decode_tokens < best.max_decode_tokens:
        losses.append(f"decode graphs hold at most {plan.max_decode_tokens} tokens")
    if (widest := max(plan.decode_requests, default=0)) < max(best.decode_requests, default=0):
        losses.append(f"batches of over {widest} requests run eagerly")
    return ", and ".join(losses)


def too_many_graphs(needed: int, max_graphs: int | None) -> AccelError:
    return AccelError(
        f"The capture plan needs {needed} graphs, and this device holds {max_graphs}. "
        + FEWER_GRAPHS
    )
