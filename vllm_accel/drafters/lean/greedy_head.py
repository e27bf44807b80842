"""The low-precision copy of the LM head from which greedy drafts come.

It scores the whole vocabulary. In real text, too many tokens lie outside any frequent part of it
that would be much smaller, in English too.
"""

from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.math_utils import cdiv, round_up

from vllm_accel.backends.low_precision import LowPrecisionMatmul
from vllm_accel.drafters.candidates import NUM_CANDIDATES
from vllm_accel.drafters.lean.block_kernels import Term, advance_markov, block_candidates
from vllm_accel.drafters.lean.kernels import argmax_candidates
from vllm_accel.drafters.lean.lm_head import Shard

# More drafts than this in a batch are bound by compute, and the original weights are as fast.
MAX_DRAFTS = 64
# The best of each block of about this many approximate logits gets an exact score.
BLOCK = 2048
# Each block is padded to a multiple of this, by repeating rows.
_ALIGNMENT = 16
# A reload must fit beside the KV cache, so this many rows are gathered at a time.
_ROWS_AT_ONCE = 16_384


class GreedyHead:
    """Low-precision copies of the LM head and, for DSpark, of the Markov head's projection."""

    def __init__(
        self, shard: Shard, matmul: type[LowPrecisionMatmul], markov_head: Any = None
    ) -> None:
        self.max_drafts = MAX_DRAFTS  # For a wider pass, the model's own LM head is as fast.
        self._shard, self._markov_head = shard, markov_head
        self._tokens = shard.tokens()
        # Ranks gather their candidates, so all have as many. Rows repeat to fill the blocks.
        size = len(shard.head.weight)
        blocks = cdiv(size, BLOCK)
        shape = round_up(cdiv(size, blocks), _ALIGNMENT), blocks
        # [blocks, block] Interleaved, so that likely tokens seldom share a block.
        self._rows_np = np.resize(np.arange(len(self._tokens), dtype=np.int32), shape).T.copy()
        self._rows = torch.tensor(self._rows_np, device=self._tokens.device)
        self._matmuls = [matmul(weight[self._rows.flatten()]) for weight in self._weights()]

    def __str__(self) -> str:
        rows = f"all {self._shard.head.org_vocab_size} rows"
        return rows if self._markov_head is None else f"{rows}, with the Markov head"

    def _weights(self) -> list[torch.Tensor]:
        head = self._shard.head
        if self._markov_head is None:
            return [head.weight]
        # Every rank holds the whole Markov head.
        first = head.shard_indices.org_vocab_start_index
        return [head.weight, self._markov_head.markov_w2.weight[first:]]

    def refresh(self) -> None:
        self._rows.copy_(torch.from_numpy(self._rows_np))  # Sleep may have discarded them.
        self._tokens.copy_(self._shard.tokens())
        for matmul, weight in zip(self._matmuls, self._weights(), strict=True):
            for index, rows in enumerate(self._rows.flatten().split(_ROWS_AT_ONCE)):
                matmul.load(weight[rows], first_row=index * _ROWS_AT_ONCE)

    def choose_row_limit(self) -> None:
        limit = self._matmuls[0].choose_row_limit(self._shard.head.weight)
        # The model's own LM head has other collectives, so all ranks must change over together.
        limits = self._shard.gather(torch.full((1, 1), float(limit), device=self._rows.device))
        self.max_drafts = min(MAX_DRAFTS, int(limits.min().item()))

    def best_tokens(self, hidden: torch.Tensor) -> torch.Tensor:
        """Drafts [rows] from [rows, hidden_size]."""
        return argmax_candidates(self.block_bests(hidden))

    def top_pairs(self, hidden: torch.Tensor) -> torch.Tensor:
        """The candidates for a tree's nodes: (logit, token) pairs [rows, count, 2], best first."""
        logits, tokens = self.block_bests(hidden).unflatten(1, (-1, 2)).unbind(2)
        logits, best = logits.topk(min(NUM_CANDIDATES, logits.shape[1]))
        tokens = tokens.gather(1, best)
        # A row that was repeated to fill the blocks may be the best of two.
        logits[:, 1:].masked_fill_(tokens[:, 1:] == tokens[:, :-1], -torch.inf)
        return torch.stack([logits, tokens], dim=2)

    def block_bests(self, hidden: torch.Tensor) -> torch.Tensor:
        """[rows, 2 * blocks] The (logit, token) pair of each block's best token, on all ranks."""
        hidden = self._shard.normed(hidden)
        base = Term(self._matmuls[0](hidden), self._shard.head.weight, hidden)
        return self._candidates(base, None)

    def best_chain(self, hidden: torch.Tensor, anchors: torch.Tensor, drafts: torch.Tensor) -> None:
        """Fill DSpark's `drafts` [num_reqs, depth]. Each depends on the token before it."""
        if self._markov_head is None:
            drafts.copy_(self.best_tokens(hidden).view(drafts.shape))
            return
        (weight, markov_weight), table = self._weights(), self._markov_head.markov_w1
        logits = self._matmuls[0](hidden).unflatten(0, drafts.shape)
        hidden, embeds = hidden.unflatten(0, drafts.shape), table(anchors)
        for step in range(drafts.shape[1]):
            base = Term(logits[:, step], weight, hidden[:, step])
            markov = Term(self._matmuls[1](embeds), markov_weight, embeds)
            advance_markov(self._candidates(base, markov), drafts, step, table.weight, embeds)

    def _candidates(self, base: Term, markov: Term | None) -> torch.Tensor:
        return self._shard.gather(block_candidates(self._rows, self._tokens, base, markov))


def markov_unsupported_reason(markov_head: Any, matmul: type[LowPrecisionMatmul]) -> str | None:
    projection = markov_head.markov_w2
    if not isinstance(projection.quant_method, UnquantizedEmbeddingMethod):
        return "the Markov head is quantised already"
    return matmul.unsupported_reason(projection.embedding_dim, projection.weight.dtype)
