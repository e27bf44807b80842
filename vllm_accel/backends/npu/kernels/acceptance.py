"""The first half of rejection sampling: how many drafts each request keeps.

`rejection.py` gives the shapes of the arguments.
"""

from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample.gumbel import spec_step_seed, tl_rand32
from vllm.v1.worker.gpu.spec_decode.draft_logits import draft_logits_row

# Verdicts on one draft. An impossible draft is missing, or has probability zero.
_IMPOSSIBLE = tl.constexpr(0)
_REJECTED = tl.constexpr(1)
_ACCEPTED = tl.constexpr(2)


@triton.jit
def load_logits(row_ptr: tl.tensor, tokens: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    logits = tl.load(row_ptr + tokens, tokens < vocab_size, other=float("-inf")).to(tl.float32)
    # Pad rows may hold NaN, for which an argmax is undefined.
    return tl.where(logits == logits, logits, float("-inf"))


@triton.jit
def _uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    # Ascend's Philox takes a 32-bit offset, which holds any position.
    return tl_rand32(seed, position.to(tl.int32), includes_zero=False)


@triton.jit
def _argmax(row_ptr: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    peak = tl.full((), float("-inf"), tl.float32)
    best = tl.zeros((), tl.int32)
    for first in range(0, vocab_size, BLOCK):
        logits = load_logits(row_ptr, first + tl.arange(0, BLOCK), vocab_size)
        value, index = tl.max(logits, axis=0, return_indices=True)
        best = tl.where(value > peak, first + index, best)
        peak = tl.where(value > peak, value, peak)
    return best


@triton.jit
def _logsumexp(
    row_ptr: tl.tensor, temperature: tl.tensor, vocab_size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    # Finite, so that a block of masked tokens gives zeros rather than NaN.
    peak = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    for first in range(0, vocab_size, BLOCK):
        logits = load_logits(row_ptr, first + tl.arange(0, BLOCK), vocab_size) / temperature
        new_peak = tl.maximum(peak, tl.max(logits, axis=0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(logits - new_peak), axis=0)
        peak = new_peak
    return peak + tl.log(total)


@triton.jit
def judge_kernel(
    verdicts_ptr: tl.tensor,  # written
    log_ratios_ptr: tl.tensor,  # written: log(p / q) of the draft token
    target_ptr: tl.tensor,
    target_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature_ptr: tl.tensor,
    draft_ptr: tl.tensor,
    draft_vocab_size: tl.tensor,
    draft_temperature_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    pos_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    draft_offsets_ptr: tl.tensor,  # written
    norms_ptr: tl.tensor,  # written
    expanded_idx_mapping_ptr: tl.tensor,
    steps_ptr: tl.tensor,
    draft_rows_ptr: tl.tensor,
    draft_row_stride: tl.tensor,
    draft_step_stride: tl.tensor,
    synthetic_rates_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Judge one row's draft as if all before it were accepted."""
    row = tl.program_id(0).to(tl.int64)
    # A request's last row has no draft. It is followed by step 0, wrapping round at the end.
    if tl.load(steps_ptr + (row + 1) % tl.num_programs(0)) == 0:
        return
    req_idx = tl.load(expanded_idx_mapping_ptr + row).to(tl.int64)
    step = tl.load(steps_ptr + row)
    temperature = tl.load(temperature_ptr + req_idx)
    uniform = _uniform(tl.load(seed_ptr + req_idx), tl.load(pos_ptr + row))
    draft = tl.load(drafts_ptr + row + 1)
    token = tl.maximum(draft, 0)
    row_ptr = target_ptr + row * target_stride
    log_ratio = tl.load(row_ptr + token).to(tl.float32)

    if temperature == 0.0:
        accepted = _argmax(row_ptr, vocab_size, BLOCK) == draft
    else:
        target_norm = _logsumexp(row_ptr, 1.0, vocab_size, BLOCK)
        tl.store(norms_ptr + 2 * row, target_norm)
        log_ratio -= target_norm
        if draft_ptr is not None:
            offset = tl.maximum(draft_logits_row(req_idx, draft_rows_ptr), 0) * draft_row_stride
            offset += step * draft_step_stride
            draft_temperature = tl.load(draft_temperature_ptr + req_idx)
            draft_norm = _logsumexp(draft_ptr + offset, draft_temperature, draft_vocab_size, BLOCK)
            tl.store(draft_offsets_ptr + row, offset)
            tl.store(norms_ptr + 2 * row + 1, draft_norm)
            # Only a pad row's token can lie beyond the drafter's vocabulary.
            column = tl.minimum(token, draft_vocab_size - 1)
            draft_logit = tl.load(draft_ptr + offset + column).to(tl.float32)
            log_ratio -= draft_logit / draft_temperature - draft_norm
        accepted = log_ratio > tl.log(uniform)
    if synthetic_rates_ptr is not None:
        accepted = uniform < tl.load(synthetic_rates_ptr + step)

    verdict = tl.where(log_ratio > float("-inf"), _REJECTED, _IMPOSSIBLE)
    verdict = tl.where(accepted, _ACCEPTED, verdict)
    tl.store(verdicts_ptr + row, tl.where(draft < 0, _IMPOSSIBLE, verdict))
    tl.store(log_ratios_ptr + row, log_ratio)


@triton.jit
def prefix_kernel(
    counts_ptr: tl.tensor,  # written
    verdicts_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    entropy_ptr: tl.tensor,
    min_entropy: tl.tensor,
    WINDOW: tl.constexpr,
) -> None:
    """Count a request's drafts up to the first rejection.

    FLy (WINDOW > 0) keeps a rejected one if the target was unsure and accepts the next WINDOW.
    """
    request = tl.program_id(0)
    first = tl.load(cu_num_logits_ptr + request)
    last = tl.load(cu_num_logits_ptr + request + 1) - 1
    stop = last
    for row in range(first, last):
        verdict = tl.load(verdicts_ptr + row)
        kept = verdict == _ACCEPTED
        if WINDOW > 0:
            lenient = (verdict == _REJECTED) & (tl.load(entropy_ptr + row) >= min_entropy)
            lenient &= row + WINDOW < last
            for ahead in tl.static_range(1, WINDOW + 1):
                lenient &= tl.load(verdicts_ptr + tl.minimum(row + ahead, last)) == _ACCEPTED
            kept |= lenient
        stop = tl.where(kept, stop, tl.minimum(stop, row))
    tl.store(counts_ptr + request, stop - first)


@triton.jit
def block_kernel(
    counts_ptr: tl.tensor,  # overwritten, except for greedy requests
    log_weights_ptr: tl.tensor,  # written: log w of the drafts that are kept
    log_ratios_ptr: tl.tensor,
    target_ptr: tl.tensor,
    target_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature_ptr: tl.tensor,
    draft_ptr: tl.tensor,
    draft_vocab_size: tl.tensor,
    draft_temperature_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    pos_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    draft_offsets_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Block verification (arxiv.org/abs/2403.10444): keep the longest prefix that passes.

    Each draft turns the prefix's weight w into min(1, w p / q). With m the sum of
    max(w p - q, 0) over the next row, the prefix passes with chance m / (m + 1 - w).
    """
    request = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + request)
    if tl.load(temperature_ptr + req_idx) == 0.0:
        return
    draft_temperature = tl.load(draft_temperature_ptr + req_idx)
    first = tl.load(cu_num_logits_ptr + request).to(tl.int64)
    num_drafts = tl.load(cu_num_logits_ptr + request + 1) - tl.load(cu_num_logits_ptr + request) - 1
    num_real = num_drafts
    for step in range(num_drafts):
        missing = tl.load(drafts_ptr + first + step + 1) < 0
        num_real = tl.where(missing, tl.minimum(num_real, step), num_real)

    count = tl.zeros((), tl.int32)
    log_weight = tl.zeros((), tl.float32)
    kept_log_weight = tl.zeros((), tl.float32)
    for step in range(num_real):
        row = first + step
        log_weight = tl.minimum(log_weight + tl.load(log_ratios_ptr + row), 0.0)
        weight = tl.exp(log_weight)
        chance = weight
        if step + 1 < num_real:
            if draft_ptr is None:
                # All of q is on the next draft.
                mass = weight * (1.0 - tl.exp(tl.load(log_ratios_ptr + row + 1)))
            else:
                p_ptr = target_ptr + (row + 1) * target_stride
                q_ptr = draft_ptr + tl.load(draft_offsets_ptr + row + 1)
                p_norm = tl.load(norms_ptr + 2 * row + 2)
                q_norm = tl.load(norms_ptr + 2 * row + 3)
                mass = tl.zeros((), tl.float32)
                for start in range(0, vocab_size, BLOCK):
                    tokens = start + tl.arange(0, BLOCK)
                    p = tl.exp(load_logits(p_ptr, tokens, vocab_size) - p_norm)
                    q_logits = load_logits(q_ptr, tokens, draft_vocab_size) / draft_temperature
                    q = tl.exp(q_logits - q_norm)
                    mass += tl.sum(tl.maximum(weight * p - q, 0.0), axis=0)
            chance = tl.where(weight < 1.0, mass / (mass + (1.0 - weight)), 1.0)
        seed = spec_step_seed(tl.load(seed_ptr + req_idx), step)
        passed = _uniform(seed, tl.load(pos_ptr + row)) <= chance
        count = tl.where(passed, step + 1, count)
        kept_log_weight = tl.where(passed, log_weight, kept_log_weight)
    tl.store(counts_ptr + request, count)
    tl.store(log_weights_ptr + request, kept_log_weight)
