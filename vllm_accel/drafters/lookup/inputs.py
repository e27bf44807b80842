"""What the lookup's kernels read."""

from typing import NamedTuple

import torch


class History(NamedTuple):
    """Each request's prompt and reply, the newest sampled token included."""

    tokens: torch.Tensor  # [max_num_reqs, width]; past a length lie an earlier request's
    lengths: torch.Tensor  # [max_num_reqs]
    vocab_size: int


class Drafted(NamedTuple):
    """A step that the drafter has finished. Pad rows and rows with no new token are left alone."""

    idx_mapping: torch.Tensor  # [rows], -1 for a pad row
    num_sampled: torch.Tensor  # [rows], 0 within a prompt
    num_rejected: torch.Tensor  # [rows]
    drafts: torch.Tensor  # [rows, k], changed in place
    depth: int  # how many columns of `drafts` are in use
