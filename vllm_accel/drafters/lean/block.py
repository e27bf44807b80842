"""Makes a block drafter lean.

Its LM head scores the whole vocabulary. A block reads that once for all its drafts, whereas each
request's own tokens would be read again for every one of them.
"""

from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.math_utils import cdiv, round_up

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.backends.low_precision import LowPrecisionMatmul
from vllm_accel.drafters.lean.block_kernels import Term, advance_markov, block_candidates
from vllm_accel.drafters.lean.drafter import log_copies
from vllm_accel.drafters.lean.kernels import BLOCK, argmax_candidates
from vllm_accel.drafters.lean.layers import (
    choose_row_limits,
    quantise_layers,
    refresh_layers,
)
from vllm_accel.drafters.lean.lm_head import ALIGNMENT, Shard, unsupported_reason

# More drafts than this in a batch are bound by compute, and the original weights are as fast.
MAX_DRAFTS = 64


class BlockHead:
    """Low-precision copies of the LM head and, for DSpark, of the Markov head's projection."""

    def __init__(self, shard: Shard, matmul: type[LowPrecisionMatmul], markov_head: Any) -> None:
        self._shard, self._markov_head = shard, markov_head
        self._tokens = shard.tokens()
        # Ranks gather their candidates, so all have as many. Rows repeat to fill the blocks.
        size = len(shard.head.weight)
        blocks = cdiv(size, BLOCK)
        shape = round_up(cdiv(size, blocks), ALIGNMENT), blocks
        # [blocks, block] Interleaved, so that likely tokens seldom share a block.
        rows = np.resize(np.arange(len(self._tokens), dtype=np.int32), shape).T.copy()
        self._rows = torch.tensor(rows, device=self._tokens.device)
        self._matmuls = [matmul(weight[self._rows.flatten()]) for weight in self._weights()]

    def __str__(self) -> str:
        return f"all {self._shard.head.org_vocab_size} rows" + (
            "" if self._markov_head is None else ", with the Markov head"
        )

    def _weights(self) -> list[torch.Tensor]:
        head = self._shard.head
        if self._markov_head is None:
            return [head.weight]
        # Every rank holds the whole Markov head.
        first = head.shard_indices.org_vocab_start_index
        return [head.weight, self._markov_head.markov_w2.weight[first:]]

    def refresh(self) -> None:
        self._tokens.copy_(self._shard.tokens())
        for matmul, weight in zip(self._matmuls, self._weights(), strict=True):
            matmul.load(weight[self._rows.flatten()])

    def best_tokens(self, hidden: torch.Tensor) -> torch.Tensor:
        """DFlash's drafts: [rows] from [rows, hidden_size]."""
        return argmax_candidates(self.top_candidates(hidden))

    def top_candidates(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, 2 * blocks] The (logit, token) pair of each block's best token."""
        base = Term(self._matmuls[0](hidden), self._shard.head.weight, hidden)
        return self._candidates(base, None)

    def best_chain(self, hidden: torch.Tensor, anchors: torch.Tensor, drafts: torch.Tensor) -> None:
        """Fill DSpark's `drafts` [num_reqs, depth]. Each depends on the token before it."""
        (weight, markov_weight), table = self._weights(), self._markov_head.markov_w1
        logits = self._matmuls[0](hidden).unflatten(0, drafts.shape)
        hidden, embeds = hidden.unflatten(0, drafts.shape), table(anchors)
        for step in range(drafts.shape[1]):
            base = Term(logits[:, step], weight, hidden[:, step])
            markov = Term(self._matmuls[1](embeds), markov_weight, embeds)
            advance_markov(self._candidates(base, markov), drafts, step, table.weight, embeds)

    def _candidates(self, base: Term, markov: Term | None) -> torch.Tensor:
        return self._shard.gather(block_candidates(self._rows, self._tokens, base, markov))


class LeanBlockDrafter:
    head: BlockHead | None = None

    @torch.no_grad()
    def __init__(
        self,
        config: VllmConfig,
        backend: DeviceBackend,
        model: Any,
        target_model: nn.Module,
        original_head_reason: str | None,
    ) -> None:
        self._model = model
        matmul, vocab_size = backend.low_precision_matmul(), config.model_config.get_vocab_size()
        markov_head = getattr(model.model, "markov_head", None)
        layers = quantise_layers(model, target_model, matmul)
        reason = (
            original_head_reason
            or unsupported_reason(model, model.config.hidden_size, vocab_size, matmul)
            or (markov_head and _markov_reason(markov_head.markov_w2, matmul))
        )
        if reason is None:
            self.head = BlockHead(Shard(model, vocab_size), matmul, markov_head)
        log_copies(layers, self.head, reason)

    @torch.inference_mode()
    def before_capture(self) -> None:
        choose_row_limits(self._model)

    @torch.inference_mode()
    def refresh(self) -> None:
        refresh_layers(self._model)
        if self.head is not None:
            self.head.refresh()


def _markov_reason(projection: Any, matmul: type[LowPrecisionMatmul]) -> str | None:
    if not isinstance(projection.quant_method, UnquantizedEmbeddingMethod):
        return "the Markov head is quantised already"
    return matmul.unsupported_reason(projection.embedding_dim, projection.weight.dtype)
