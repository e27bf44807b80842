"""Picks drafts from approximate logits, and a few exact ones."""

from typing import NamedTuple

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.lean.kernels import best_candidate, exact_score, without_nan


class Term(NamedTuple):
    """One of the products whose sum is the logits."""

    approx_logits: torch.Tensor  # [rows, blocks * block], in the order of `head_rows`
    weight: torch.Tensor  # [head rows, width]
    inputs: torch.Tensor  # [rows, width]


@triton.jit
def _candidates_kernel(
    candidates_ptr,  # [rows, blocks, 2] an exact score, and its token
    head_rows_ptr,  # [blocks, BLOCK] the LM head row of each approximate logit
    tokens_ptr,  # [head rows] the token of each
    logits_ptr,
    weight_ptr,
    hidden_ptr,
    bias_ptr,  # the Markov head's term, if RANK is not 0
    markov_weight_ptr,
    embeds_ptr,
    logits_stride,
    hidden_stride,
    BLOCK: tl.constexpr,
    PADDED_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
):
    row, block, blocks = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    columns = tl.arange(0, PADDED_BLOCK)
    inside = columns < BLOCK
    logits_ptr += row * logits_stride + block * BLOCK
    logits = tl.load(logits_ptr + columns, mask=inside, other=float("-inf")).to(tl.float32)
    if RANK > 0:
        bias_ptr += (row * blocks + block) * BLOCK
        logits += tl.load(bias_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    column = tl.argmax(without_nan(logits), axis=0)
    best = tl.load(head_rows_ptr + block * BLOCK + column).to(tl.int64)
    score = exact_score(weight_ptr + best * WIDTH, hidden_ptr + row * hidden_stride, WIDTH, CHUNK)
    if RANK > 0:
        score += exact_score(
            markov_weight_ptr + best * RANK, embeds_ptr + row * RANK, RANK, PADDED_RANK
        )
    candidates_ptr += (row * blocks + block) * 2
    tl.store(candidates_ptr, without_nan(score))
    tl.store(candidates_ptr + 1, tl.load(tokens_ptr + best).to(tl.float32))


def block_candidates(
    head_rows: torch.Tensor, tokens: torch.Tensor, base: Term, markov: Term | None
) -> torch.Tensor:
    """For each row, the (score, token) of the best in each block of `head_rows`."""
    (rows, width), (blocks, block) = base.inputs.shape, head_rows.shape
    rank = 0 if markov is None else markov.weight.shape[1]
    markov = markov or base  # With rank 0 the kernel never reads it.
    candidates = torch.empty(rows, blocks, 2, dtype=torch.float32, device=tokens.device)
    _candidates_kernel[rows, blocks](
        candidates,
        head_rows,
        tokens,
        base.approx_logits,
        base.weight,
        base.inputs,
        markov.approx_logits,
        markov.weight,
        markov.inputs,
        base.approx_logits.stride(0),
        base.inputs.stride(0),
        BLOCK=block,
        PADDED_BLOCK=triton.next_power_of_2(block),
        WIDTH=width,
        CHUNK=min(4096, triton.next_power_of_2(width)),
        RANK=rank,
        PADDED_RANK=triton.next_power_of_2(max(rank, 1)),
    )
    return candidates.flatten(1)


@triton.jit(do_not_specialize=["step"])
def _advance_kernel(
    candidates_ptr,  # [rows, COUNT, 2]
    drafts_ptr,  # [rows, k]
    table_ptr,  # [vocab_size, RANK]
    embeds_ptr,  # [rows, RANK]
    drafts_stride,
    step,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
):
    row = tl.program_id(0)
    token = best_candidate(candidates_ptr + row * 2 * COUNT, COUNT, PADDED_COUNT).to(tl.int64)
    tl.store(drafts_ptr + row * drafts_stride + step, token)
    columns = tl.arange(0, PADDED_RANK)
    embed = tl.load(table_ptr + token * RANK + columns, mask=columns < RANK, other=0.0)
    tl.store(embeds_ptr + row * RANK + columns, embed, mask=columns < RANK)


def advance_markov(
    candidates: torch.Tensor,
    drafts: torch.Tensor,
    step: int,
    table: torch.Tensor,
    embeds: torch.Tensor,
) -> None:
    """Make each row's best candidate its draft, and put that token's embedding in `embeds`."""
    (rows, rank), count = embeds.shape, candidates.shape[1] // 2
    _advance_kernel[(rows,)](
        candidates,
        drafts,
        table,
        embeds,
        drafts.stride(0),
        step,
        COUNT=count,
        PADDED_COUNT=triton.next_power_of_2(count),
        RANK=rank,
        PADDED_RANK=triton.next_power_of_2(rank),
    )
