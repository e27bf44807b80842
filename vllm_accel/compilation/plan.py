"""The capture plan: which batch sizes get a graph. Pure arithmetic."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from vllm_accel.config.options import MAX_VERIFIED_TOKENS
from vllm_accel.errors import AccelError

# Graphs keep the activations of their widest batch for good. At this budget an 8B model
# gets about 2,000 tokens, where a step is long enough to hide eager launches anyway. That
# is 1 GiB more than vLLM's default of 512 tokens takes.
ACTIVATION_BUDGET_BYTES = 1344 << 20
# A mixed step is a full decode batch plus a prompt chunk of about this many tokens.
PROMPT_TOKENS = 512
# Launching an 8B model's step eagerly can take the host as long as a GPU needs for this many
# tokens. So where graphs are not scarce, mixed steps get them up to here. Such a step is bound by
# compute, and padding costs it its full share.
LONG_PROMPT_TOKENS, LONG_PROMPT_STEP = 2048, 64
# Capture time grows with the number of sizes. Eight to a doubling pads by at most 12.5%.
SIZES_PER_DOUBLING = (8, 4, 2, 1)
# Below about 128 tokens a pass waits for the weights, so padding is free.
MIXED_MIN_STEP, FREE_PADDING_TOKENS = 16, 128
# The target, the drafter's two, and the round's inputs, four samplers and drafts.
GRAPHS_PER_DECODE_SIZE = 9
# The target and the samplers are captured again for each count of active LoRA adapters.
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

    def num_graphs(self, workload: Workload) -> int:
        # For each query length, vLLM stops at the first size that reaches the token limit.
        sizes = self.decode_requests if workload.full_graphs else []
        shapes = sum(
            min(len(sizes), 1 + bisect_left(sizes, self.max_decode_tokens // query_len))
            for query_len in workload.query_lens
        )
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
    """The best plan within the budgets. What is given is kept, and only that may fail to fit."""
    given: dict[str, Any] = {
        "decode_requests": decode_requests and sorted(set(decode_requests)),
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
    """From the best to the smallest. Most steps are decodes, so their graphs go last."""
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
    # A mixed size costs a graph a layer, so those are thinned first.
    for decode in decode_grids:
        for mixed in (*mixed_grids, fewest):
            yield CapturePlan(decode, mixed, decode_limit)
    # Then the widest go, whose steps are long enough to hide eager launches.
    for count in range(len(fewest) - 1, 0, -1):
        yield CapturePlan(decode_grids[-1], fewest[:count], decode_limit)
    for decode in decode_grids:
        yield CapturePlan(decode, [], decode_limit)

    undrafted = request_limit * min(workload.query_lens)
    while decode_limit > undrafted:
        decode_limit = max(undrafted, decode_limit // 2)
        yield CapturePlan(decode_grids[-1], [], decode_limit)
    for count in range(len(decode_grids[-1]) - 1, 0, -1):
        yield CapturePlan(decode_grids[-1][:count], [], decode_limit)


def _describe_loss(workload: Workload, best: CapturePlan, plan: CapturePlan) -> str:
    losses = []
    reach, best_reach = (max(each.mixed_tokens, default=0) for each in (plan, best))
    if workload.graphs_per_mixed_size and reach < best_reach:
        steps = f"mixed steps of over {reach} tokens" if reach else "steps with a prompt"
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
