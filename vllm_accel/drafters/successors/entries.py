"""The table on the host, where it is built."""

from dataclasses import dataclass

import numpy as np

NUM_SUCCESSORS = 8


@dataclass
class Entries:
    """The ids below `num_known` have their successors. Any other is followed by itself."""

    tokens: np.ndarray  # [vocab_size, NUM_SUCCESSORS] int32, the likeliest first
    probs: np.ndarray  # [vocab_size, NUM_SUCCESSORS] float32, 0 for no successor
    num_known: int

    @classmethod
    def empty(cls, vocab_size: int) -> "Entries":
        tokens = np.arange(vocab_size, dtype=np.int32)[:, None].repeat(NUM_SUCCESSORS, axis=1)
        return cls(tokens, np.zeros(tokens.shape, np.float32), num_known=0)

    @property
    def is_complete(self) -> bool:
        return self.num_known == len(self.tokens)

    def extend(self, tokens: np.ndarray, logits: np.ndarray) -> None:
        """Add the next ids, from the model's best tokens after each in a few contexts.

        Both arguments are [ids, contexts, NUM_SUCCESSORS]. Log-probabilities do as `logits`.
        """
        count, contexts, _ = tokens.shape
        usable = np.isfinite(logits) & (tokens >= 0) & (tokens < len(self.tokens))
        logits = np.where(usable, logits, np.float32(-1e30))
        weights = np.exp(logits - logits.max(axis=2, keepdims=True))
        # One more context's share is left for the successors that these did not show.
        probs = weights * usable / weights.sum(axis=2, keepdims=True) / (contexts + 1)
        tokens, probs = np.where(usable, tokens, 0).reshape(count, -1), probs.reshape(count, -1)

        # A token's first mention gets the probability of them all.
        same = tokens[:, :, None] == tokens[:, None, :]
        is_repeat = np.tril(same, k=-1).any(axis=2)
        probs = np.where(is_repeat, 0, (same * probs[:, None, :]).sum(axis=2))
        best = np.argsort(-probs, axis=1, kind="stable")[:, :NUM_SUCCESSORS]
        added = slice(self.num_known, self.num_known + count)
        self.tokens[added] = np.take_along_axis(tokens, best, axis=1)
        self.probs[added] = np.take_along_axis(probs, best, axis=1)
        self.num_known += count
