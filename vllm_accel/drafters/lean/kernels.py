"""Finds each row's best tokens, from the LM head's approximate logits and a few exact ones."""

import torch
from vllm.triton_utils import tl, triton

# The best of each block of this many approximate logits gets an exact score.
BLOCK = 2048
# A request's own tokens are scored by this many programs for each such block.
_REQUEST_VOCAB_PROGRAMS = 2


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
def _top_candidates_kernel(
    candidates_ptr,  # [rows, programs, 2] an exact score, and its token
    approx_logits_ptr,  # [rows, NUM_BLOCKS * BLOCK]
    frequent_vocab_ptr,  # [NUM_BLOCKS * BLOCK] the LM head row of each approximate logit
    tokens_ptr,  # [head rows] the token of each
    weight_ptr,  # [head rows, WIDTH]
    weight_stride,
    hidden_ptr,  # [rows, WIDTH]
    hidden_stride,
    idx_mapping_ptr,  # [rows]
    request_vocab_ptr,  # [max_num_reqs, 1 + CAPACITY] a count, then head rows
    CAPACITY: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
):
    row, program, programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    hidden_ptr += row * hidden_stride
    best_score = tl.full((), float("-inf"), tl.float32)
    best = tl.full((), 0, tl.int32)
    if program < NUM_BLOCKS:
        columns = tl.arange(0, PADDED_BLOCK)
        approx_logits_ptr += (row * NUM_BLOCKS + program) * BLOCK
        approx_logits = tl.load(
            approx_logits_ptr + columns, mask=columns < BLOCK, other=float("-inf")
        )
        column = tl.argmax(without_nan(approx_logits.to(tl.float32)), axis=0)
        best = tl.load(frequent_vocab_ptr + program * BLOCK + column)
        best_score = exact_score(
            weight_ptr + best.to(tl.int64) * weight_stride, hidden_ptr, WIDTH, CHUNK
        )
    elif CAPACITY > 0:
        request_vocab_ptr += tl.maximum(tl.load(idx_mapping_ptr + row), 0) * (1 + CAPACITY)
        count = tl.minimum(tl.load(request_vocab_ptr), CAPACITY)
        for index in range(program - NUM_BLOCKS, count, programs - NUM_BLOCKS):
            head_row = tl.load(request_vocab_ptr + 1 + index)
            score = exact_score(
                weight_ptr + head_row.to(tl.int64) * weight_stride, hidden_ptr, WIDTH, CHUNK
            )
            best = tl.where(score > best_score, head_row, best)
            best_score = tl.where(score > best_score, score, best_score)
    candidates_ptr += (row * programs + program) * 2
    tl.store(candidates_ptr, without_nan(best_score))
    # fp32 holds any id below 2**24, and lets one collective carry both.
    tl.store(candidates_ptr + 1, tl.load(tokens_ptr + best).to(tl.float32))


def top_candidates(
    approx_logits: torch.Tensor,
    frequent_vocab: torch.Tensor,
    tokens: torch.Tensor,
    weight: torch.Tensor,
    hidden: torch.Tensor,
    idx_mapping: torch.Tensor,
    request_vocab: torch.Tensor | None,
) -> torch.Tensor:
    """A few (score, token) pairs for each row, the best token among them.

    `frequent_vocab` is [blocks, block], and `request_vocab` is the table of `RequestVocab`.
    """
    (rows, width), (blocks, block) = hidden.shape, frequent_vocab.shape
    programs = blocks if request_vocab is None else blocks * (1 + _REQUEST_VOCAB_PROGRAMS)
    candidates = torch.empty(rows, programs, 2, dtype=torch.float32, device=hidden.device)
    _top_candidates_kernel[rows, programs](
        candidates,
        approx_logits,
        frequent_vocab,
        tokens,
        weight,
        weight.stride(0),
        hidden,
        hidden.stride(0),
        idx_mapping,
        request_vocab,
        CAPACITY=0 if request_vocab is None else request_vocab.shape[1] - 1,
        NUM_BLOCKS=blocks,
        BLOCK=block,
        PADDED_BLOCK=triton.next_power_of_2(block),
        WIDTH=width,
        CHUNK=min(4096, triton.next_power_of_2(width)),
    )
    return candidates.flatten(1)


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
