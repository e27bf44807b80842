"""The second half of rejection sampling: the token that follows the accepted drafts.

`rejection.py` gives the shapes of the arguments.
"""

from vllm.triton_utils import tl, triton

from vllm_accel.backends.npu.kernels.acceptance import load_logits


@triton.jit
def residual_kernel(
    residual_ptr: tl.tensor,  # written
    last_pos_ptr: tl.tensor,  # written
    counts_ptr: tl.tensor,
    log_weights_ptr: tl.tensor,
    target_ptr: tl.tensor,
    target_stride: tl.tensor,
    vocab_size: tl.tensor,
    temperature_ptr: tl.tensor,
    draft_ptr: tl.tensor,
    draft_vocab_size: tl.tensor,
    draft_temperature_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    pos_ptr: tl.tensor,
    draft_offsets_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    idx_mapping_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The logits of that token: log max(p - q, 0) after a random rejection, else log p."""
    request = tl.program_id(0).to(tl.int64)
    row = tl.load(cu_num_logits_ptr + request).to(tl.int64) + tl.load(counts_ptr + request)
    last = tl.load(cu_num_logits_ptr + request + 1) - 1
    draft = tl.load(drafts_ptr + tl.minimum(row + 1, last))
    req_idx = tl.load(idx_mapping_ptr + request)
    temperature = tl.load(temperature_ptr + req_idx)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = load_logits(target_ptr + row * target_stride, tokens, vocab_size)

    if (row < last) & (draft >= 0) & (temperature != 0.0):
        if draft_ptr is None:
            logits = tl.where(tokens == draft, float("-inf"), logits)
        else:
            log_p = logits - tl.load(norms_ptr + 2 * row)
            if log_weights_ptr is not None:
                log_p += tl.load(log_weights_ptr + request)
            q_ptr = draft_ptr + tl.load(draft_offsets_ptr + row)
            draft_temperature = tl.load(draft_temperature_ptr + req_idx)
            log_q = load_logits(q_ptr, tokens, draft_vocab_size) / draft_temperature
            log_q -= tl.load(norms_ptr + 2 * row + 1)
            excess = log_p + tl.log(1.0 - tl.exp(log_q - log_p))
            logits = tl.where(log_p > log_q, excess, float("-inf"))

    tl.store(residual_ptr + request * vocab_size + tokens, logits, tokens < vocab_size)
    if tl.program_id(1) == 0:
        tl.store(last_pos_ptr + request, tl.load(pos_ptr + row))


@triton.jit
def emit_kernel(
    sampled_ptr: tl.tensor,  # written
    sampled_stride: tl.tensor,
    counts_ptr: tl.tensor,  # accepted drafts in, sampled tokens out
    last_tokens_ptr: tl.tensor,
    drafts_ptr: tl.tensor,
    cu_num_logits_ptr: tl.tensor,
) -> None:
    request = tl.program_id(0)
    count = tl.load(counts_ptr + request)
    first = tl.load(cu_num_logits_ptr + request)
    row_ptr = sampled_ptr + request * sampled_stride
    for step in range(count):
        tl.store(row_ptr + step, tl.load(drafts_ptr + first + step + 1))
    tl.store(row_ptr + count, tl.load(last_tokens_ptr + request))
    tl.store(counts_ptr + request, count + 1)
