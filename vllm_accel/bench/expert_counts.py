"""Counts, inside a worker, how many experts the target's rounds touch."""

from collections import Counter, defaultdict
from typing import Any

import torch


class ExpertCounts:
    """vLLM's routers report to it as to their capturer. A shared expert is not counted."""

    def __init__(self) -> None:
        self._by_requests: dict[int, Counter[str]] = defaultdict(Counter)
        self._requests = 0  # of the step that is running, or 0 if it holds a prompt

    def begin_step(self, batch: Any) -> None:
        self._requests = 0 if batch.has_prefill else batch.num_reqs

    def capture(self, _layer_id: int, chosen: torch.Tensor) -> None:
        """`chosen` is [tokens, top_k], with -1 for padding."""
        if self._requests:
            real = [experts for experts in chosen.tolist() if experts[0] >= 0]
            totals = self._by_requests[self._requests]
            totals.update(layers=1, tokens=len(real), experts=len(set().union(*real)))

    def take(self) -> dict[str, float] | None:
        """The means for one layer, over the rounds since the last call that had most requests."""
        if not self._by_requests:
            return None
        totals = self._by_requests[max(self._by_requests)]
        self._by_requests.clear()
        return {name: totals[name] / totals["layers"] for name in ("experts", "tokens")}
