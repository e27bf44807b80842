"""For a draft tree: at each of the drafter's drafts, the best span that goes another way."""

from typing import NamedTuple

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.lookup.choice import best_spans, follow_span, pick
from vllm_accel.drafters.lookup.inputs import Drafted, History
from vllm_accel.drafters.lookup.search import MAX_SPLITS


class Branches(NamedTuple):
    """Branch j follows the drafter's first j drafts, and then a span."""

    tokens: torch.Tensor  # [rows, steps (j), steps], valid from column j on
    scores: torch.Tensor  # [rows, steps (j)] the span's points, or 0 for no branch


@triton.jit(do_not_specialize=["splits"])
def _branches_kernel(
    tokens_ptr,
    scores_ptr,
    idx_mapping_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    history_ptr,  # [max_num_reqs, width]
    lengths_ptr,  # [max_num_reqs]
    keys_ptr,  # [rows, splits, 2, STEPS]
    k,
    width,
    vocab_size,
    splits,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
):
    row, step = tl.program_id(0), tl.program_id(1)
    req_idx = tl.load(idx_mapping_ptr + row).to(tl.int64)
    points = row * 0
    if req_idx >= 0:
        history_ptr += req_idx * width
        drafts_ptr += row * k
        length = tl.minimum(tl.load(lengths_ptr + req_idx), width)
        found, sources, tokens, scores = best_spans(
            keys_ptr + row * splits * 2 * STEPS, history_ptr, splits, STEPS, SPLITS
        )
        if pick(tokens, step) != tl.load(drafts_ptr + step).to(tl.int32):
            points = pick(tl.where(found, scores, 0), step)
        if points > 0:
            span = follow_span(history_ptr, drafts_ptr, sources, tokens, step, length, vocab_size)
            tl.store(tokens_ptr + (row * STEPS + step) * STEPS + tl.arange(0, STEPS), span)
    tl.store(scores_ptr + row * STEPS + step, points)


def find_branches(
    step: Drafted, history: History, keys: torch.Tensor, splits: int, out: Branches
) -> None:
    """Call it after the search, while `step` still holds the drafter's own drafts."""
    rows, k = step.drafts.shape
    _branches_kernel[rows, step.depth](
        out.tokens,
        out.scores,
        step.idx_mapping,
        step.drafts,
        history.tokens,
        history.lengths,
        keys,
        k,
        history.tokens.shape[1],
        history.vocab_size,
        splits,
        STEPS=keys.shape[2],
        SPLITS=MAX_SPLITS,
        num_warps=1,
    )
