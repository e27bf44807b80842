"""Ruling tokens out: top-k, top-p and grammars."""

import torch
from vllm.triton_utils import tl, triton

# Sorting takes several times the memory of its input.
_MAX_SORTED_LOGITS = 1 << 24


def top_k_top_p(
    logits: torch.Tensor,  # [num_rows, vocab_size], changed in place
    k: torch.Tensor | None,  # [num_rows]: the size of the vocabulary means no top-k
    p: torch.Tensor | None,  # [num_rows]
) -> torch.Tensor:
    """Top-k, then top-p. Tokens that tie with the last one kept are kept too.

    `npu_top_k_top_p` copies each surviving token by itself, and vLLM's torch code scatters. Both
    take over ten times as long as comparing with a cut-off, when a row has no filter.
    """
    step = max(1, _MAX_SORTED_LOGITS // logits.shape[1])
    for start in range(0, len(logits), step):
        rows = slice(start, start + step)
        lowest = _lowest_kept(
            logits[rows], None if k is None else k[rows], None if p is None else p[rows]
        )
        logits[rows].masked_fill_(logits[rows] < lowest, -torch.inf)
    return logits


def _lowest_kept(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    """[num_rows, 1]."""
    ascending, vocab_size = logits.sort(dim=1).values, logits.shape[1]
    lowest = ascending[:, :1]
    if k is not None:
        lowest = ascending.gather(1, (vocab_size - k.clamp(1, vocab_size)).long()[:, None])
    if p is None:
        return lowest
    ascending = ascending.masked_fill(ascending < lowest, -torch.inf)
    dropped = ascending.float().softmax(1).cumsum(1) <= 1 - p[:, None]
    dropped[:, -1] = False
    return ascending.masked_fill(dropped, torch.inf).amin(1, keepdim=True)


@triton.heuristics({"BLOCK_SIZE": lambda args: 4096})
@triton.jit
def grammar_kernel(
    logits_ptr: tl.tensor,  # [num_rows, vocab_size]
    logits_stride: tl.tensor,
    owners_ptr: tl.tensor,  # [num_masks]: request * MASK_STRIDE + step
    cu_num_logits_ptr: tl.tensor,  # [num_reqs + 1]
    allowed_ptr: tl.tensor,  # [num_masks, num_words]: one bit for each token
    num_words: tl.tensor,
    vocab_size: tl.tensor,
    MASK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    mask_index = tl.program_id(0)
    owner = tl.load(owners_ptr + mask_index)
    request = owner // MASK_STRIDE
    row = tl.load(cu_num_logits_ptr + request) + owner % MASK_STRIDE
    if row < tl.load(cu_num_logits_ptr + request + 1):
        words = tl.program_id(1) * (BLOCK_SIZE // 32) + tl.arange(0, BLOCK_SIZE // 32)
        packed = tl.load(allowed_ptr + mask_index * num_words + words, words < num_words, other=0)
        bits = tl.reshape(packed[:, None] & (1 << tl.arange(0, 32))[None, :], (BLOCK_SIZE,))

        # Ascend honours a store's mask only if it is a range. With any other it rewrites
        # the whole block, which here would race with the next row.
        tokens = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        block_ptr = logits_ptr + row.to(tl.int64) * logits_stride + tokens
        logits = tl.load(block_ptr, tokens < vocab_size).to(tl.float32)
        tl.store(block_ptr, tl.where(bits == 0, float("-inf"), logits), tokens < vocab_size)
