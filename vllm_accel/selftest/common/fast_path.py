"""The fast path's own kernels. A pad row has index -1."""

from typing import Any

import torch
from vllm.utils.math_utils import cdiv

from vllm_accel.round import kernels, processors
from vllm_accel.round.buffers import FIRST_TOKEN, NUM_DRAFTED, NUM_REJECTED, NUM_SAMPLED
from vllm_accel.round.matching import MatchingSampler
from vllm_accel.selftest.compare import expect_close, expect_equal, ints, stand_in
from vllm_accel.selftest.registry import check

_FAST_PATH = "the fast path"
_AVOID = """pass --compilation-config '{"cudagraph_mode": "PIECEWISE"}'"""
_VOCAB = 2048 + 45
# Two requests with three tokens each, then a pad row. The first has a chain, the second a fork.
_REQUESTS, _DEPTHS, _PARENTS = (
    [1, 1, 1, 0, 0, 0, -1, -1, -1],
    [0, 1, 2, 0, 1, 1],
    [-1, 0, 1, -1, 0, 0],
)
_TOKENS = [5, 2060, 7, 6, 8, 9]


def buffers_for(device: torch.device, rows: int, query_len: int) -> Any:
    """What the kernels use of `RoundBuffers` and of vLLM's `InputBatch`, filled with 9."""

    def filled(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.full(shape, 9, device=device).to(dtype)

    tokens, long = rows * query_len, torch.int64
    by_token = ("input_ids", "draft_sampled", "expanded_local_pos", "parents")
    long_by_token = ("positions", "expanded_idx_mapping", "readable_expanded_idx_mapping")
    return stand_in(
        num_reqs=rows,
        num_tokens=tokens,
        **{name: filled(tokens) for name in by_token},
        **{name: filled(tokens, dtype=long) for name in long_by_token},
        **{name: filled(rows) for name in ("seq_lens", "num_sampled", "num_rejected", "num_wrong")},
        readable_idx_mapping=filled(rows, dtype=long),
        is_padding=filled(tokens, dtype=torch.bool),
        query_start_loc=filled(rows + 1) * 0,
        packed_output=filled(rows, FIRST_TOKEN + query_len),
    )


@check(_FAST_PATH, _AVOID)
def inputs_and_outputs(device: torch.device) -> None:
    """The second request was given one of its two drafts."""
    batch = buffers_for(device, 3, 3)
    batch.idx_mapping = ints([1, 0, -1], device, torch.int64)
    batch.num_scheduled_drafts = ints([2, 1, -1], device, torch.int64)
    states = stand_in(
        num_speculative_steps=2,
        num_computed_tokens=stand_in(gpu=ints([40, 300], device)),
        last_sampled_tokens=ints([[10], [20]], device, torch.int64),
        draft_tokens=ints([[11, 12], [21, 22]], device, torch.int64),
    )
    kernels.load_inputs(batch, states, batch, None)
    expect_equal(batch.draft_sampled, [20, 21, 22, 10, 11, -1, 0, 0, 0])
    expect_equal(batch.input_ids, [20, 21, 22, 10, 11, 0, 0, 0, 0])
    expect_equal(batch.positions, [300, 301, 302, 40, 41, 42, 0, 1, 2])
    expect_equal(batch.is_padding, [False] * 6 + [True] * 3)
    expect_equal(batch.expanded_idx_mapping, _REQUESTS)
    expect_equal(batch.seq_lens, [303, 43, 3])
    expect_equal(batch.query_start_loc, [0, 3, 6, 9])

    sampled = ints([[21, 22, 23], [15, 0, 0], [7, 7, 7]], device, torch.int64)
    kernels.pack_output(sampled, ints([3, 1, 2], device), batch)
    packed = batch.packed_output.cpu()
    expect_equal(packed[:2, [NUM_SAMPLED, NUM_REJECTED, NUM_DRAFTED]], [[3, 0, 2], [1, 2, 1]])
    expect_equal(packed[:2, FIRST_TOKEN:], [[21, 22, 23], [15, 0, 0]])
    expect_equal(batch.num_sampled, [3, 1, 0])
    expect_equal(batch.num_rejected, [0, 2, 0])

    drafts = ints([[31, 32], [41, 42], [51, 52]], device, torch.int64)
    kernels.store_drafts(drafts, 1, batch.idx_mapping, states)
    expect_equal(states.draft_tokens, [[41, -1], [31, -1]])


@check("speculation under `auto`", 'name the method, such as "eagle", in --speculative-config')
def matching(device: torch.device) -> None:
    """All drafts are right; the second is wrong; there are none."""
    drawn = ints([1, 2, 3, 4, 5, 6, 7], device, torch.int64)
    sampler = stand_in(synthetic_conditional_rates=None, num_speculative_steps=2)
    unused = torch.zeros(7, dtype=torch.int64, device=device)
    drafts, starts = ints([0, 1, 2, 0, 4, 9, 0], device), ints([0, 3, 6, 7], device)
    sampled, counts = MatchingSampler.match(
        sampler, drawn, drafts, unused, unused, starts, unused, 3
    )
    expect_equal(counts, [3, 2, 1])
    expect_equal(sampled.cpu()[torch.arange(3) < counts.cpu()[:, None]], [1, 2, 3, 4, 5, 7])


def _paths(device: torch.device) -> list[torch.Tensor]:
    by_token = (ints([*values, 0, 0, 0], device) for values in (_DEPTHS, _PARENTS, _TOKENS))
    return [ints(_REQUESTS, device, torch.int64), *by_token]


def _drafts_before(token: int) -> list[int]:
    """The drafts on the way from the root to this token, itself included."""
    parent = token // 3 * 3 + _PARENTS[token]
    return [*_drafts_before(parent), _TOKENS[token]] if _DEPTHS[token] else []


def _random_bits(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Words [rows, num_words], and their bits [rows, vocab_size]."""
    words = torch.randint(-(2**31), 2**31, (rows, cdiv(_VOCAB, 32)), dtype=torch.int32)
    return words, (words[..., None] >> torch.arange(32) & 1).flatten(1)[:, :_VOCAB].bool()


@check(f"structured outputs on {_FAST_PATH}", _AVOID)
def grammar(device: torch.device) -> None:
    (words, allowed), expected = _random_bits(3), torch.randn(6, _VOCAB).bfloat16()
    logits = expected.to(device)
    processors._grammar_kernel[6, 2](
        logits_ptr=logits,
        logits_stride=_VOCAB,
        first_mask_ptr=ints([-1, 0], device),
        bitmask_ptr=words.to(device),
        num_words=words.shape[1],
        vocab_size=_VOCAB,
        query_len=3,
        BLOCK=2048,
    )
    expected[3:].masked_fill_(~allowed, -torch.inf)
    expect_equal(logits, expected)


@check(f"penalties on {_FAST_PATH}", _AVOID)
def penalties(device: torch.device) -> None:
    (words, in_prompt), expected = _random_bits(2), torch.randn(9, _VOCAB)
    counts, logits = torch.randint(3, (2, _VOCAB), dtype=torch.int32), expected.to(device)
    settings = torch.tensor([[1.5, 1.1], [0.2, 0.4], [0.3, 0.1]])
    # As in `SamplingSettings`, index -1 can be read.
    vectors = [torch.nn.functional.pad(row, (4, 0)).to(device)[4:] for row in settings]
    processors._penalties_kernel[9, 2](
        logits,
        *_paths(device),
        *vectors,
        in_prompt_ptr=words.to(device),
        num_words=words.shape[1],
        counts_ptr=counts.to(device),
        vocab_size=_VOCAB,
        query_len=3,
        BLOCK=2048,
    )
    for token, (row, request) in enumerate(zip(expected[:6], _REQUESTS, strict=False)):
        repetition, frequency, presence = settings[:, request]
        seen = counts[request].clone()
        seen[_drafts_before(token)] += 1
        factor = torch.where(in_prompt[request] | (seen > 0), repetition, 1)
        row *= torch.where(row > 0, 1 / factor, factor)
        row -= frequency * seen + presence * (seen > 0)
    expect_close(logits, expected, atol=1e-4, rtol=1e-4)


@check(f"bad_words on {_FAST_PATH}", _AVOID)
def bad_words(device: torch.device) -> None:
    """Request 0 forbids "6 9 30" and "40". Request 1 forbids "5 2060 7 50"."""
    logits = torch.zeros(9, _VOCAB, device=device)
    processors._bad_words_kernel[(9,)](
        logits,
        *_paths(device),
        num_words_ptr=ints([2, 1], device),
        word_starts_ptr=ints([[0, 3, 4], [0, 4, 0]], device),
        word_starts_stride=3,
        word_tokens_ptr=ints([[6, 9, 30, 40], [5, 2060, 7, 50]], device),
        word_tokens_stride=4,
        history_ptr=ints([[1, 2, 6], [3, 4, 5]], device),
        history_stride=3,
        prompt_len_ptr=ints([1, 2], device),
        total_len_ptr=ints([3, 3], device),
        vocab_size=_VOCAB,
        query_len=3,
        num_warps=1,
    )
    expect_equal(logits.cpu().nonzero(), [[2, 50], [3, 40], [4, 40], [5, 30], [5, 40]])
