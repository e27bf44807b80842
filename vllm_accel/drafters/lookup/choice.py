"""Chooses between the drafter and the spans that were found, and learns from what is accepted.

A span is trusted when its score reaches the request's threshold. The first trusted span that
disagrees with the drafter supplies that draft and all later ones, because the drafter's later
drafts follow from its own earlier ones.
"""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.lookup.inputs import Drafted, History
from vllm_accel.drafters.lookup.search import MAX_NEAR, MAX_SPLITS, POSITIONS

# Points for each token of the unbroken run, for each match near it, and for the oldest run of
# that length going on with the same token.
RUN_POINTS, NEAR_POINTS, AGREEMENT_POINTS = tl.constexpr(4), tl.constexpr(2), tl.constexpr(6)
BASE_THRESHOLD = tl.constexpr(11)
# The threshold moves when the first draft came from the wrong source.
RISE, FALL = tl.constexpr(2), tl.constexpr(1)
# That is slow to notice a strong drafter, whose drafts short spans would make worse. So its streak
# gains 1 for a right first draft and loses 1 for a wrong one, and raises the threshold from
# FREE_STREAK up. A new request's 0 is high: a weak drafter loses that lead within a few rounds.
# At MAX_STREAK the threshold is above any span's score, unless spans have proved better.
MIN_STREAK, FREE_STREAK, MAX_STREAK = tl.constexpr(-7), tl.constexpr(-5), tl.constexpr(8)
STREAK_POINTS = tl.constexpr(4)

# The columns of a request's record, which starts as zeros.
THRESHOLD_OFFSET = tl.constexpr(0)
HEAD_STREAK = tl.constexpr(1)
DEPTH = tl.constexpr(2)  # how many drafts are pending
FROM_HEAD = tl.constexpr(3)  # how many of those are the drafter's
HEAD_TOKEN = tl.constexpr(4)  # the drafter's first draft, used or not
UNUSED_TOKEN = tl.constexpr(5)  # the first draft of the source that was passed over
THRESHOLD_DELTA = tl.constexpr(6)  # how the threshold moves if the reply goes on with that token
NEXT_POSITION = tl.constexpr(7)  # with no drafter: see `copying.py`. It counts from 1
RECORD_SIZE = tl.constexpr(8)


@triton.jit
def count_drafts(record_ptr, counts_ptr, num_sampled, num_rejected):
    """Add the pending drafts to the counts [drafter or lookup, verified or accepted]."""
    verified = tl.minimum(num_sampled + num_rejected - 1, tl.load(record_ptr + DEPTH))
    accepted = tl.minimum(num_sampled - 1, verified)
    columns = tl.arange(0, 4)
    both = tl.where((columns == 0) | (columns == 2), verified, accepted)
    heads = tl.minimum(both, tl.load(record_ptr + FROM_HEAD))
    added = tl.where(columns < 2, heads, both - heads)
    tl.store(counts_ptr + columns, tl.load(counts_ptr + columns) + added.to(tl.int64))


@triton.jit
def threshold_of(offset, streak):
    return offset + tl.maximum(streak - FREE_STREAK, 0) * STREAK_POINTS + BASE_THRESHOLD


@triton.jit
def _learn(record_ptr, token):
    """Compare both sources' first drafts with the token that came. Returns the threshold."""
    offset, streak = tl.load(record_ptr + THRESHOLD_OFFSET), tl.load(record_ptr + HEAD_STREAK)
    offset += tl.where(
        token == tl.load(record_ptr + UNUSED_TOKEN), tl.load(record_ptr + THRESHOLD_DELTA), 0
    )
    change = tl.where(token == tl.load(record_ptr + HEAD_TOKEN), 1, -1)
    streak += tl.where(tl.load(record_ptr + DEPTH) > 0, change, 0)
    streak = tl.minimum(tl.maximum(streak, MIN_STREAK), MAX_STREAK)
    tl.store(record_ptr + THRESHOLD_OFFSET, offset)
    tl.store(record_ptr + HEAD_STREAK, streak)
    return threshold_of(offset, streak)


@triton.jit
def pick(values, index):
    return tl.sum(tl.where(tl.arange(0, values.shape[0]) == index, values, 0), axis=0)


@triton.jit
def best_spans(keys_ptr, history_ptr, splits, STEPS: tl.constexpr, SPLITS: tl.constexpr):
    """For each draft: whether a span was found, where it goes on, with which token, its score."""
    steps = tl.arange(0, STEPS)
    parts = tl.arange(0, SPLITS)[:, None]
    offsets = parts * 2 * STEPS + steps[None, :]
    best = tl.max(tl.load(keys_ptr + offsets, mask=parts < splits, other=0), axis=0)
    oldest = tl.max(tl.load(keys_ptr + STEPS + offsets, mask=parts < splits, other=0), axis=0)
    found = best > 0
    rank, sources = best // POSITIONS, best % POSITIONS
    tokens = tl.load(history_ptr + sources)
    oldest_tokens = tl.load(history_ptr + tl.where(found, POSITIONS - 1 - oldest % POSITIONS, 0))
    score = rank // (MAX_NEAR + 1) * RUN_POINTS + rank % (MAX_NEAR + 1) * NEAR_POINTS
    score += tl.where(tokens == oldest_tokens, AGREEMENT_POINTS, 0)
    return found, sources, tokens, score


@triton.jit
def follow_span(history_ptr, drafts_ptr, sources, tokens, first, length, vocab_size):
    """The drafts from `first` on, as that draft's span gives them."""
    steps = tl.arange(0, sources.shape[0])
    # A span that reaches the end of the history goes on into the drafts themselves.
    source = pick(sources, first)
    at = source + tl.maximum(steps - first, 0) % (length + first - source)
    span = tl.where(
        at < length,
        tl.load(history_ptr + tl.minimum(at, length - 1)),
        tl.load(drafts_ptr + tl.maximum(at - length, 0)).to(tl.int32),
    )
    return tl.where((span >= 0) & (span < vocab_size), span, pick(tokens, first))


@triton.jit(do_not_specialize=["depth", "splits"])
def _choose_kernel(
    idx_mapping_ptr,  # [rows]
    num_sampled_ptr,  # [rows]
    num_rejected_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    history_ptr,  # [max_num_reqs, width]
    lengths_ptr,  # [max_num_reqs]
    keys_ptr,  # [rows, splits, 2, STEPS]
    records_ptr,  # [max_num_reqs, RECORD_SIZE]
    counts_ptr,  # [max_num_reqs, drafter or lookup, verified or accepted]
    copied_ptr,  # [rows, STEPS]
    k,
    width,
    vocab_size,
    depth,
    splits,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row).to(tl.int64)
    num_sampled = tl.load(num_sampled_ptr + row).to(tl.int32)
    steps = tl.arange(0, STEPS)
    copied = tl.zeros([STEPS], tl.int32)
    if (req_idx >= 0) & (num_sampled > 0):
        history_ptr += req_idx * width
        record_ptr = records_ptr + req_idx * RECORD_SIZE
        drafts_ptr += row * k
        length = tl.minimum(tl.load(lengths_ptr + req_idx), width)
        num_rejected = tl.load(num_rejected_ptr + row).to(tl.int32)
        count_drafts(record_ptr, counts_ptr + req_idx * 4, num_sampled, num_rejected)
        threshold = _learn(record_ptr, tl.load(history_ptr + length - num_sampled))

        found, sources, tokens, score = best_spans(
            keys_ptr + row * splits * 2 * STEPS, history_ptr, splits, STEPS, SPLITS
        )
        trusted = found & (score >= threshold)

        heads = tl.load(drafts_ptr + steps, mask=steps < depth, other=0).to(tl.int32)
        differs = found & (tokens != heads)
        from_head = tl.min(tl.where(trusted & differs, steps, depth), axis=0)
        copied = (trusted | (steps >= from_head)).to(tl.int32)
        if from_head < depth:
            span = follow_span(
                history_ptr, drafts_ptr, sources, tokens, from_head, length, vocab_size
            )
            drafts = tl.where(steps < from_head, heads, span)
            tl.store(drafts_ptr + steps, drafts.to(tl.int64), mask=steps < depth)

        taken = from_head == 0
        tl.store(record_ptr + HEAD_TOKEN, pick(heads, 0))
        tl.store(record_ptr + UNUSED_TOKEN, pick(tl.where(taken, heads, tokens), 0))
        tl.store(
            record_ptr + THRESHOLD_DELTA,
            pick(differs.to(tl.int32), 0) * tl.where(taken, RISE, -FALL),
        )
        tl.store(record_ptr + FROM_HEAD, from_head)
        tl.store(record_ptr + DEPTH, depth)
    tl.store(copied_ptr + row * STEPS + steps, copied)


class Chooser:
    def __init__(self, max_num_reqs: int, k: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(max_num_reqs, *shape, dtype=dtype, device=device)

        self.records = zeros(RECORD_SIZE.value)
        # By request index, so that no two programs add to one count. They are never reset.
        self.counts = zeros(2, 2, dtype=torch.int64)
        # By row: the drafts that a span decided, even where the drafter said the same.
        self.copied = zeros(triton.next_power_of_2(k))

    def __call__(self, step: Drafted, history: History, keys: torch.Tensor, splits: int) -> None:
        rows, k = step.drafts.shape
        _choose_kernel[(rows,)](
            step.idx_mapping,
            step.num_sampled,
            step.num_rejected,
            step.drafts,
            history.tokens,
            history.lengths,
            keys,
            self.records,
            self.counts,
            self.copied,
            k,
            history.tokens.shape[1],
            history.vocab_size,
            step.depth,
            splits,
            STEPS=self.copied.shape[1],
            SPLITS=MAX_SPLITS,
            num_warps=1,
        )
