"""Draws with a temperature and top-p in two launches, without filtering the logits.

vLLM masks the tokens outside the nucleus, and takes the best of the rest under Gumbel noise. The
best of all tokens is that same token whenever it lies in the nucleus, so with probability p or
more. If it does not, then no less likely token does, and the search goes on among the likelier.
As in vLLM, of equal logits the lower id enters the nucleus first.
"""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import gumbel_noised_argmax

_BLOCK = 1024
_SCAN_BLOCK = 16384
# What the first kernel stores for each block of a row.
_SCORE, _TOKEN, _LOGIT, _MAX, _SUM = (tl.constexpr(field) for field in range(5))
_FIELDS = tl.constexpr(5)


@triton.jit
def _request(idx_mapping_ptr, temperature_ptr, seeds_ptr, SCALED: tl.constexpr):
    """This row's request, its temperature and seed, and what to divide its logits by."""
    req_idx = tl.load(idx_mapping_ptr + tl.program_id(0)).to(tl.int64)
    temperature = tl.load(temperature_ptr + req_idx, mask=req_idx >= 0, other=0.0)
    seed = tl.load(seeds_ptr + req_idx, mask=req_idx >= 0, other=0)
    divisor = tl.where((temperature == 0.0) | SCALED, 1.0, temperature)
    return req_idx, temperature, seed, divisor


@triton.jit
def _best_of_block(logits, ids, allowed, seed, position, temperature, divisor):
    """The best noisy score among the allowed tokens, with that token and its logit."""
    scaled = tl.where(allowed, logits / divisor, float("-inf"))
    score, column = gumbel_noised_argmax(
        scaled, ids, allowed, seed, position, temperature, False, False, False
    )
    token = tl.min(ids, axis=0) + column
    return score, token, tl.max(tl.where(ids == token, logits, float("-inf")), axis=0)


@triton.jit
def _likelier(logits, ids, logit, token):
    return (logits > logit) | ((logits == logit) & (ids < token))


@triton.jit
def _pick(values, index):
    return tl.max(tl.where(tl.arange(0, values.shape[0]) == index, values, float("-inf")), axis=0)


@triton.jit(do_not_specialize=["idx_mapping_ptr", "positions_ptr"])
def _blocks_kernel(
    blocks_ptr,  # [rows, _FIELDS, num_blocks] float32, which holds any token id exactly
    logits_ptr,  # [rows, vocab_size]
    logits_stride,
    idx_mapping_ptr,  # [rows], -1 for a pad row
    positions_ptr,  # [rows]
    temperature_ptr,  # [max_num_reqs]
    seeds_ptr,  # [max_num_reqs]
    vocab_size,
    SCALED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, block, num_blocks = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    _, temperature, seed, divisor = _request(idx_mapping_ptr, temperature_ptr, seeds_ptr, SCALED)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    logits_ptr += row * logits_stride
    logits = tl.load(logits_ptr + ids, mask=ids < vocab_size, other=float("-inf")).to(tl.float32)
    logits = tl.where(logits == logits, logits, float("-inf"))  # A pad row may hold NaN.
    position = tl.load(positions_ptr + row)
    score, token, logit = _best_of_block(
        logits, ids, ids < vocab_size, seed, position, temperature, divisor
    )
    peak = tl.maximum(tl.max(logits, axis=0), -3e38)
    blocks_ptr += row * _FIELDS * num_blocks + block
    tl.store(blocks_ptr + _SCORE * num_blocks, score)
    tl.store(blocks_ptr + _TOKEN * num_blocks, token.to(tl.float32))
    tl.store(blocks_ptr + _LOGIT * num_blocks, logit)
    tl.store(blocks_ptr + _MAX * num_blocks, peak)
    tl.store(blocks_ptr + _SUM * num_blocks, tl.sum(tl.exp((logits - peak) * (1.0 / divisor))))


@triton.jit(do_not_specialize=["idx_mapping_ptr", "positions_ptr"])
def _draw_kernel(
    drawn_ptr,  # [rows]
    blocks_ptr,
    logits_ptr,
    logits_stride,
    idx_mapping_ptr,
    positions_ptr,
    temperature_ptr,
    seeds_ptr,
    top_k_ptr,  # [max_num_reqs]
    top_p_ptr,  # [max_num_reqs]
    vocab_size,
    num_blocks,
    SCALED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    SCAN_BLOCK: tl.constexpr,
):
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS)
    req_idx, temperature, seed, divisor = _request(
        idx_mapping_ptr, temperature_ptr, seeds_ptr, SCALED
    )
    top_p = tl.load(top_p_ptr + req_idx, mask=req_idx >= 0, other=1.0)
    top_k = tl.load(top_k_ptr + req_idx, mask=req_idx >= 0, other=0)
    position = tl.load(positions_ptr + row)
    logits_ptr += row * logits_stride
    blocks_ptr += row * _FIELDS * num_blocks + blocks
    exists = blocks < num_blocks
    scores = tl.load(blocks_ptr + _SCORE * num_blocks, mask=exists, other=float("-inf"))
    tokens = tl.load(blocks_ptr + _TOKEN * num_blocks, mask=exists, other=0.0)
    values = tl.load(blocks_ptr + _LOGIT * num_blocks, mask=exists, other=float("-inf"))
    peaks = tl.load(blocks_ptr + _MAX * num_blocks, mask=exists, other=-3e38)
    sums = tl.load(blocks_ptr + _SUM * num_blocks, mask=exists, other=0.0)
    peak, factor = tl.max(peaks, axis=0), 1.0 / divisor
    total = tl.sum(sums * tl.exp((peaks - peak) * factor))

    best = tl.argmax(scores, axis=0)
    searching = (temperature != 0.0) & (top_p < 1.0) & (top_k >= vocab_size)
    while searching:
        token, logit = _pick(tokens, best).to(tl.int32), _pick(values, best)
        # The mass of the likelier tokens. The mass of all others is a bound that costs nothing.
        mass = total - tl.exp((logit - peak) * factor)
        if mass >= top_p * total:
            masses = tl.zeros([SCAN_BLOCK], tl.float32)
            for start in range(0, vocab_size, SCAN_BLOCK):
                ids = start + tl.arange(0, SCAN_BLOCK)
                logits = tl.load(logits_ptr + ids, mask=ids < vocab_size, other=float("-inf"))
                logits = logits.to(tl.float32)
                likelier = _likelier(logits, ids, logit, token)
                masses += tl.where(likelier, tl.exp((logits - peak) * factor), 0.0)
            mass = tl.sum(masses)
        searching = (mass >= top_p * total) & (mass > 0.0)
        if searching:
            # A block whose best token is now ruled out keeps that score as an upper bound, and
            # is read again only if the bound leads.
            stale = tl.where(_likelier(values, tokens.to(tl.int32), logit, token), 0.0, 1.0)
            scores = tl.where(peaks < logit, float("-inf"), scores)
            best = tl.argmax(scores, axis=0)
            while _pick(stale, best) > 0.0:
                block_ids = best * BLOCK + tl.arange(0, BLOCK)
                block = tl.load(
                    logits_ptr + block_ids, mask=block_ids < vocab_size, other=float("-inf")
                ).to(tl.float32)
                allowed = _likelier(block, block_ids, logit, token)
                score, winner, value = _best_of_block(
                    block, block_ids, allowed, seed, position, temperature, divisor
                )
                scores = tl.where(blocks == best, score, scores)
                tokens = tl.where(blocks == best, winner.to(tl.float32), tokens)
                values = tl.where(blocks == best, value, values)
                stale = tl.where(blocks == best, 0.0, stale)
                best = tl.argmax(scores, axis=0)
            searching = _pick(scores, best) > float("-inf")
    tl.store(drawn_ptr + row, tl.minimum(_pick(tokens, best).to(tl.int64), vocab_size - 1))


def sample_top_p(
    logits: torch.Tensor,
    idx_mapping: torch.Tensor,
    positions: torch.Tensor,
    temperature: torch.Tensor,
    seeds: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
    scaled: bool,
) -> torch.Tensor:
    """Implements `TopPSampler`."""
    rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, _BLOCK)
    blocks = logits.new_empty(rows, _FIELDS.value, num_blocks, dtype=torch.float32)
    drawn = logits.new_empty(rows, dtype=torch.int64)
    _blocks_kernel[rows, num_blocks](
        blocks,
        logits,
        logits.stride(0),
        idx_mapping,
        positions,
        temperature,
        seeds,
        vocab_size,
        SCALED=scaled,
        BLOCK=_BLOCK,
    )
    _draw_kernel[(rows,)](
        drawn,
        blocks,
        logits,
        logits.stride(0),
        idx_mapping,
        positions,
        temperature,
        seeds,
        top_k,
        top_p,
        vocab_size,
        num_blocks,
        SCALED=scaled,
        BLOCK=_BLOCK,
        BLOCKS=triton.next_power_of_2(num_blocks),
        SCAN_BLOCK=_SCAN_BLOCK,
        num_warps=16,
    )
    return drawn
