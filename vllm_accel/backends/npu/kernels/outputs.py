"""What a request may ask to see besides its tokens, in torch operators.

Each function takes the arguments of the kernel that it replaces, strides included.
"""

import torch
from torch.nn.functional import pad


def count_nans(
    logits: torch.Tensor,  # [num_rows, vocab_size]
    _stride: int,
    counts: torch.Tensor,  # [num_rows], written
    _vocab_size: int,
    BLOCK_SIZE: int,
) -> None:
    counts.copy_(logits.isnan().sum(dim=1))


def fill_logprob_token_ids(
    token_ids: torch.Tensor,  # [num_rows, 1 + width], written
    _token_ids_stride: int,
    is_valid: torch.Tensor,  # [num_rows, 1 + width], written
    _is_valid_stride: int,
    sampled: torch.Tensor,  # [num_rows]
    top_ids: torch.Tensor,  # [num_rows, NUM_TOPK], or anything if NUM_TOPK is 0
    _top_ids_stride: int,
    idx_mapping: torch.Tensor,  # [num_rows]
    num_named: torch.Tensor,  # [max_num_reqs]
    named_ids: torch.Tensor,  # [max_num_reqs, max_named]
    _named_ids_stride: int,
    NUM_TOPK: int,
    PADDED_COLS: int,
) -> None:
    """List the sampled token, then those that its request names, or else the likeliest."""
    width = token_ids.shape[1] - 1
    ids = named_ids[idx_mapping, :width]
    ids = pad(ids, (0, width - ids.shape[1]))
    count = num_named[idx_mapping, None]
    if NUM_TOPK:
        ids = torch.where(count > 0, ids, pad(top_ids, (0, width - NUM_TOPK)))
        count = count.masked_fill(count == 0, NUM_TOPK)
    is_valid.copy_(torch.arange(width + 1, device=ids.device) <= count)
    token_ids[:, 0] = sampled
    token_ids[:, 1:] = ids.masked_fill(~is_valid[:, 1:], 0)


def compact_sampling_mask(
    logits: torch.Tensor,  # [num_rows, vocab_size]
    _row_stride: int,
    _column_stride: int,
    cu_num_logits: torch.Tensor,  # [num_reqs + 1]
    num_sampled: torch.Tensor,  # [num_reqs]
    token_ids: torch.Tensor,  # [num_reqs * ROWS_PER_REQUEST, max_num_kept], written
    _token_ids_stride: int,
    packed: torch.Tensor,  # [num_reqs * ROWS_PER_REQUEST, ceil(vocab_size / 8)], written
    _packed_stride: int,
    counts: torch.Tensor,  # [num_reqs * ROWS_PER_REQUEST], written
    vocab_size: int,
    max_num_kept: int,
    ROWS_PER_REQUEST: int,
    BLOCK_SIZE: int,
) -> None:
    """The tokens that each sample could have been: the first ids, the count, and as bits."""
    device = logits.device
    steps = torch.arange(ROWS_PER_REQUEST, device=device)
    was_sampled = steps < num_sampled[:, None]  # [num_reqs, ROWS_PER_REQUEST]
    rows = (cu_num_logits[: len(num_sampled), None] + steps) * was_sampled
    kept = logits.isfinite()[rows.flatten()] & was_sampled.view(-1, 1)
    counts.copy_(kept.sum(dim=1))

    # Ascend's vector cores sort floats only. Every token id is exact in fp32.
    ids = torch.arange(vocab_size, dtype=torch.float32, device=device)
    ids = ids.masked_fill(~kept, vocab_size)
    token_ids.copy_(ids.topk(max_num_kept, largest=False).values)

    bits = pad(kept.int(), (0, -vocab_size % 8)).view(len(kept), -1, 8)
    packed.copy_(sum((bits[..., bit] * (1 << bit) for bit in range(1, 8)), bits[..., 0]))
