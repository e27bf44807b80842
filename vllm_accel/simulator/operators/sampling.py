"""npu_top_k_top_p: sets the logits outside each row's top-k and top-p to minus infinity."""

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import FLOATS, Rules

_RULES = Rules("npu_top_k_top_p")


def check_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> None:
    rules = _RULES
    rules.dtype(FLOATS, logits=logits)
    rules.require(logits.dim() == 2, "`logits` must be [rows, vocabulary]")
    rules.require(p is not None or k is not None, "`p` or `k` is needed")
    for name, tensor, dtype in (("p", p, logits.dtype), ("k", k, torch.int32)):
        if tensor is not None:
            rules.dtype([dtype], **{name: tensor})
            rules.require(tensor.shape == logits.shape[:1], f"`{name}` must be [rows]")


def meta(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    """torch_npu's meta kernel needs `k`, which its schema and CANN do not."""
    return logits.new_empty(logits.shape)


def top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    ascending, order = logits.float().sort(dim=-1, stable=True)
    vocabulary = logits.size(1)
    if k is not None:
        # The page stops at 1,024. CANN 9.1's own takes any k, and one out of range keeps all.
        kept = torch.where((k > 0) & (k < vocabulary), k, vocabulary)
        kth = ascending.gather(1, vocabulary - kept.long()[:, None])
        ascending.masked_fill_(ascending < kth, -torch.inf)
    if p is not None:
        _RULES.require(((p >= 0) & (p <= 1)).all(), "`p` must be from 0 to 1")
        dropped = ascending.softmax(-1).cumsum(-1) <= 1 - p.float()[:, None]
        dropped[:, -1] = False
        ascending.masked_fill_(dropped, -torch.inf)
    return torch.empty_like(ascending).scatter_(1, order, ascending)
