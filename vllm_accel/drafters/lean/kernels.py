"""Scores a token exactly, and finds the best among (score, token) pairs."""

import torch
from vllm.triton_utils import tl, triton


@triton.jit
def without_nan(scores):
    """A pad row may hold NaN, of which argmax can give any index."""
    return tl.where(scores == scores, scores, float("-inf"))


@triton.jit
def exact_score(weight_ptr, hidden_ptr, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    total = tl.zeros((CHUNK,), tl.float32)
    for start in tl.static_range(0, WIDTH, CHUNK):
        columns = start + tl.arange(0, CHUNK)
        weight = tl.load(weight_ptr + columns, mask=columns < WIDTH, other=0.0)
        hidden = tl.load(hidden_ptr + columns, mask=columns < WIDTH, other=0.0)
        total += weight.to(tl.float32) * hidden.to(tl.float32)
    return tl.sum(total, axis=0)


@triton.jit
def best_candidate(candidates_ptr, COUNT: tl.constexpr, PADDED_COUNT: tl.constexpr):
    """The token with the best score, and of equals the lowest."""
    offsets = tl.arange(0, PADDED_COUNT)
    scores = tl.load(candidates_ptr + 2 * offsets, mask=offsets < COUNT, other=float("-inf"))
    tokens = tl.load(candidates_ptr + 2 * offsets + 1, mask=offsets < COUNT, other=2.0**24)
    best = tl.min(tl.where(scores == tl.max(scores, axis=0), tokens, 2.0**24), axis=0)
    return best.to(tl.int32)


@triton.jit
def _argmax_candidates_kernel(
    tokens_ptr, candidates_ptr, COUNT: tl.constexpr, PADDED_COUNT: tl.constexpr
):
    row = tl.program_id(0)
    tl.store(
        tokens_ptr + row, best_candidate(candidates_ptr + row * 2 * COUNT, COUNT, PADDED_COUNT)
    )


def argmax_candidates(candidates: torch.Tensor) -> torch.Tensor:
    """Each row's best token."""
    rows, count = len(candidates), candidates.shape[1] // 2
    tokens = torch.empty(rows, dtype=torch.int64, device=candidates.device)
    _argmax_candidates_kernel[(rows,)](tokens, candidates, count, triton.next_power_of_2(count))
    return tokens
