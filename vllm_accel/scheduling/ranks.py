"""Ranks that step together must draft alike, even where each has a scheduler of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from vllm_accel.scheduling.shape import DraftShape


class Vote(NamedTuple):
    requests: int
    depth: int


ABSTAIN = Vote(requests=0, depth=0)


class DepthAgreement:
    """Of an MoE model's data-parallel ranks, whose drafters' passes hold collectives.

    Their engine cores already compare notes after a wave's first step, and then at an interval.
    Each adds its vote there, so all change the depth at the same step. Every rank is padded to
    the widest batch, so the busiest rank knows what a round costs, and its vote wins.
    """

    def __init__(self, interval: int) -> None:
        self.depth = 0
        self._interval = interval
        self._steps = 0  # of this wave

    def vote(self, requests: int, choose: Callable[[int], DraftShape]) -> Vote | None:
        """Call it after each step. Gives None on every rank unless they now compare notes."""
        self._steps += 1
        if self._steps != 1 and self._steps % self._interval:
            return None
        return Vote(requests, choose(requests).depth) if requests else ABSTAIN

    def count(self, votes: Sequence[Vote], all_idle: bool) -> None:
        busiest = max(votes, key=lambda vote: vote.requests)
        if busiest.requests:
            self.depth = busiest.depth
        if all_idle:
            self._steps = 0
