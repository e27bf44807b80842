"""Sets q to one-hot for drafts that lookup chose.

The rejection sampler accepts draft j with probability p / q, and q must be the distribution that
the draft came from, given everything before it. Whether a span decides draft j depends only on
the history and on earlier drafts, so there q is one-hot. That holds even if the drafter happened
to draw the same token: keeping its q for those draws alone would accept them too often.
"""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache, draft_logits_row

from vllm_accel.drafters.lookup.inputs import Drafted

_BLOCK = 4096


@triton.jit
def _set_one_hot_kernel(
    idx_mapping_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    copied_ptr,  # [rows, steps]
    temperature_ptr,  # [max_num_reqs]
    logits_ptr,  # [cache rows, k, vocab_size]
    row_mapping_ptr,  # [max_num_reqs], or None
    k,
    steps,
    vocab_size,
    BLOCK: tl.constexpr,
):
    row, step = tl.program_id(0), tl.program_id(1)
    if tl.load(copied_ptr + row * steps + step) != 0:
        req_idx = tl.load(idx_mapping_ptr + row)
        cache_row = draft_logits_row(req_idx, row_mapping_ptr)
        # Greedy verification never reads the logits.
        if (cache_row >= 0) & (tl.load(temperature_ptr + req_idx) != 0):
            draft = tl.load(drafts_ptr + row * k + step).to(tl.int32)
            tokens = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
            tl.store(
                logits_ptr + (cache_row * k + step) * vocab_size + tokens,
                tl.where(tokens == draft, 0.0, float("-inf")),
                mask=tokens < vocab_size,
            )


def set_one_hot(
    step: Drafted,
    copied: torch.Tensor,
    temperature: torch.Tensor,
    cache: DraftLogitsCache,
) -> None:
    """Put all of each copied draft's probability on its token."""
    (rows, k), vocab_size = step.drafts.shape, cache.values.shape[2]
    _set_one_hot_kernel[(rows, step.depth, triton.cdiv(vocab_size, _BLOCK))](
        step.idx_mapping,
        step.drafts,
        copied,
        temperature,
        cache.values,
        cache.row_mapping,
        k,
        copied.shape[1],
        vocab_size,
        BLOCK=_BLOCK,
    )
