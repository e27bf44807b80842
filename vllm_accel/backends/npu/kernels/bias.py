"""`allowed_token_ids`, `logit_bias` and `min_tokens`, in plain torch with no host wait."""

import torch
from torch import Tensor


def apply_logit_bias(
    logits: Tensor,  # [num_rows, vocab_size], changed in place
    expanded_idx_mapping: Tensor,  # [num_rows]
    pos: Tensor,  # [num_rows]
    num_allowed_token_ids: Tensor,  # [max_num_reqs], as is the first dimension of all the rest
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    def listed(table: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's token ids, and which are real. The others repeat the first."""
        ids = table[expanded_idx_mapping].long()
        real = torch.arange(ids.shape[1], device=ids.device) < counts[expanded_idx_mapping][:, None]
        return torch.where(real, ids, ids[:, :1]), real

    ids, real = listed(allowed_token_ids, num_allowed_token_ids)
    kept = logits.gather(1, ids)
    logits.masked_fill_(real[:, :1], -torch.inf).scatter_(1, ids, kept)

    ids, real = listed(logit_bias_token_ids, num_logit_bias)
    logits.scatter_add_(
        1, ids, torch.where(real, logit_bias[expanded_idx_mapping], 0).to(logits.dtype)
    )

    ids, real = listed(stop_token_ids, num_stop_token_ids)
    kept = logits.gather(1, ids)
    too_soon = real[:, :1] & (pos + 1 < min_lens[expanded_idx_mapping])[:, None]
    logits.scatter_(1, ids, kept.masked_fill(too_soon, -torch.inf))
    if check_all_masked_rows:  # a grammar may allow nothing but a stop token
        stuck = (logits.amax(1) == -torch.inf) & (restore_when_all_masked[expanded_idx_mapping] > 0)
        logits.scatter_(1, ids, kept.masked_fill(too_soon & ~stuck[:, None], -torch.inf))
