"""The tokens among which a draft tree's nodes are chosen, as (logit, token) pairs in float32."""

from collections.abc import Callable

import torch

# A tree's node gets its children from this many of the best tokens after it.
NUM_CANDIDATES = 16


def top_pairs(logits: torch.Tensor) -> torch.Tensor:
    """[rows, NUM_CANDIDATES, 2], best first, from [rows, vocab_size]."""
    best, tokens = logits.topk(NUM_CANDIDATES)
    return torch.stack([best.float(), tokens.float()], dim=2)


class CandidateRecorder:
    """Gets the candidates out of vLLM's `propose`, which returns only the drafts."""

    def __init__(self) -> None:
        self.active = False  # if so, the speculator's `sample_draft` must call `keep`
        self._kept: list[torch.Tensor] = []

    def record(self, propose: Callable[[], object]) -> torch.Tensor:
        """Call `propose`, which samples drafts once, and return the candidates that it kept."""
        self.active = True
        try:
            propose()
        finally:
            self.active, kept, self._kept = False, self._kept, []
        (candidates,) = kept
        return candidates

    def keep(self, candidates: torch.Tensor) -> torch.Tensor:
        self._kept.append(candidates)
        return candidates
