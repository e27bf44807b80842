"""Reads the drafter's LM head, and copies it for sampled drafts. The original is never written."""

from typing import Any, cast

import torch
from torch import nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_accel.backends.low_precision import LowPrecisionMatmul


def _shared_head(drafter: nn.Module) -> Any:
    """A DeepSeek-style MTP drafter keeps its last norm and its LM head in its one layer."""
    found = [m for name, m in drafter.named_modules() if name.endswith(".shared_head")]
    return found[0] if len(found) == 1 else None


def _lm_head(drafter: nn.Module) -> Any:
    return getattr(_shared_head(drafter), "head", None) or getattr(drafter, "lm_head", None)


class Shard:
    """This rank's rows of a drafter's LM head, and the tokens that they stand for."""

    def __init__(self, drafter: Any, vocab_size: int) -> None:
        self._drafter = drafter
        self.head = _lm_head(drafter)
        self.vocab_size = vocab_size
        self._norm = getattr(_shared_head(drafter), "norm", None)
        if self._norm is not None and not self.gives_models_logits():
            self._norm = None  # Some models have applied it already.

    def normed(self, hidden: torch.Tensor) -> torch.Tensor:
        """The LM head's input, from what the model's `compute_logits` takes."""
        return hidden if self._norm is None else self._norm(hidden)

    def gives_models_logits(self) -> bool:
        """Whether `normed` and a matmul give the same logits as the model's own code."""
        weight, seeded = self.head.weight, torch.Generator().manual_seed(0)
        # States of three sizes, so that a norm, a bias and a soft cap each show.
        states = torch.randn(3, weight.shape[1], generator=seeded, device="cpu")
        states *= torch.tensor([[1 / 16], [4], [256]], device="cpu")
        states = states.to(weight.device, weight.dtype)
        plain = self.widen(nn.functional.linear(self.normed(states), weight), self.all_tokens())
        return _alike(plain.float().cpu(), self._drafter.compute_logits(states).float().cpu())

    def all_tokens(self) -> torch.Tensor:
        """The token of every row, on any rank. EAGLE-3 keeps them as offsets."""
        rows = torch.arange(self.head.org_vocab_size, device=self.head.weight.device)
        offsets = getattr(self._drafter, "draft_id_to_target_id", None)
        return rows if offsets is None else rows + offsets

    def tokens(self) -> torch.Tensor:
        span = self.head.shard_indices
        return self.all_tokens()[span.org_vocab_start_index : span.org_vocab_end_index].int()

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        if self.head.tp_size == 1:
            return local
        return tensor_model_parallel_all_gather(local.contiguous())

    def widen(self, local: torch.Tensor, all_tokens: torch.Tensor) -> torch.Tensor:
        """Logits for the whole vocabulary, from those of this rank's rows."""
        logits = self.gather(local)[:, : len(all_tokens)]
        if getattr(self._drafter, "draft_id_to_target_id", None) is None:
            return logits
        wide = logits.new_full((len(logits), self.vocab_size), float("-inf"))
        return wide.index_copy_(1, all_tokens, logits)


def unsupported_reason(
    drafter: Any, hidden_size: int, vocab_size: int, matmul: type[LowPrecisionMatmul]
) -> str | None:
    """Why the drafter must keep its own LM head, if it must. Every rank gives the same answer."""
    head = _lm_head(drafter)
    if not isinstance(head, VocabParallelEmbedding) or head.embedding_dim != hidden_size:
        return "it is not a standard LM head of vLLM"
    if not isinstance(head.quant_method, UnquantizedEmbeddingMethod | UnquantizedLinearMethod):
        return "it is quantised already"
    weight = cast(torch.Tensor, head.weight)
    if head.parallel_group or head.org_vocab_size <= len(weight) * (head.tp_size - 1):
        return "it is not spread over the tensor-parallel ranks"
    if reason := matmul.unsupported_reason(hidden_size, weight.dtype):
        return reason
    if not Shard(drafter, vocab_size).gives_models_logits():
        return "the model changes its logits after the matmul"
    return None


def _alike(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    if not torch.equal(ours.isfinite(), theirs.isfinite()):
        return False
    ours, theirs = ours.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
    return bool(((ours - theirs).norm(dim=1) <= 0.02 * ours.norm(dim=1)).all())


class SamplingHead:
    """All logits, for drafts that are sampled.

    The verifier is given these very logits, so their errors cannot bias the reply.
    """

    def __init__(self, shard: Shard, matmul: type[LowPrecisionMatmul]) -> None:
        self._shard = shard
        self._all_tokens = shard.all_tokens()
        self._matmul = matmul(shard.head.weight)

    def __str__(self) -> str:
        return f"all {len(self._all_tokens)} rows"

    def refresh(self) -> None:
        self._all_tokens.copy_(self._shard.all_tokens())
        self._matmul.load(self._shard.head.weight)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._shard.widen(self._matmul(self._shard.normed(hidden)), self._all_tokens)
