"""Turns the times of engine steps into the figures of a cell."""

from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from vllm_accel.bench.results import Cell
from vllm_accel.bench.suites import PROMPT_TOKENS

# The first whole-batch step holds a prefill, and the engine schedules ahead of its outputs.
_SETTLING_STEPS = 3


class Step(NamedTuple):
    ended: float
    requests: int
    tokens: int


class Round(NamedTuple):
    seconds: float
    # Means over the batch.
    tokens: float
    context: float


def steady_rounds(steps: Sequence[Step], load: int) -> list[Round]:
    """The steps of one pass that held the whole batch, as those just before them did."""
    rounds, streak = [], 0
    for index, generated in enumerate(accumulate(step.tokens for step in steps)):
        step = steps[index]
        streak = streak + 1 if step.requests == load else 0
        if streak > _SETTLING_STEPS:
            seconds = step.ended - steps[index - 1].ended
            rounds.append(Round(seconds, step.tokens / load, PROMPT_TOKENS + generated / load))
    return rounds


def summarise(turns: Sequence[Sequence[Round]], load: int, rates: Sequence[float]) -> Cell:
    """`rates` is the acceptance that was imposed at each of the k positions."""
    rounds = [one for turn in turns for one in turn]
    seconds = median(one.seconds for one in rounds)
    medians = [median(one.seconds for one in turn) for turn in turns]
    return Cell(
        load=load,
        # The luck of a few hundred draws would add 3% of noise to the tokens that were counted.
        tokens_per_s=load * (1 + sum(rates)) / seconds,
        acceptance=fmean(one.tokens for one in rounds),
        round_ms=1e3 * seconds,
        mean_round_ms=1e3 * fmean(one.seconds for one in rounds),
        spread=(max(medians) - min(medians)) / seconds if len(turns) > 1 else None,
        rounds=len(rounds),
        context=fmean(one.context for one in rounds),
    )
