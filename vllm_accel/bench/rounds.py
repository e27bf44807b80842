"""Turns the times of engine steps into the figures of a cell."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from statistics import fmean, median, mode
from typing import NamedTuple

from vllm_accel.bench.results import Cell, Phase
from vllm_accel.bench.suites import PROMPT_TOKENS

# The first whole-batch step holds a prefill, and the engine schedules ahead of its outputs.
_SETTLING_STEPS = 3
# A depth holds once this many of a window of rounds take it.
_HOLDING, _WINDOW = 8, 10


class Step(NamedTuple):
    ended: float
    requests: int
    tokens: int
    drafts: int


class Round(NamedTuple):
    ended: float
    seconds: float
    # The drafts that a request had verified, in this round and in the one before.
    depth: int
    last_depth: int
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
            last = steps[index - 1]
            rounds.append(
                Round(
                    ended=step.ended,
                    seconds=step.ended - last.ended,
                    depth=round(step.drafts / load),
                    last_depth=round(last.drafts / load),
                    tokens=step.tokens / load,
                    context=PROMPT_TOKENS + generated / load,
                )
            )
    return rounds


def summarise(turns: Sequence[Sequence[Round]], load: int, rates: Sequence[float]) -> Cell:
    """`rates` is the acceptance that was imposed at each of the k positions."""
    rounds = [one for turn in turns for one in turn]
    seconds = median(one.seconds for one in rounds)
    speed = _speed(rounds, rates)
    speeds = [_speed(turn, rates) for turn in turns]
    return Cell(
        load=load,
        tokens_per_s=load * speed,
        acceptance=fmean(one.tokens for one in rounds),
        round_ms=1e3 * seconds,
        mean_round_ms=1e3 * fmean(one.seconds for one in rounds),
        spread=(max(speeds) - min(speeds)) / speed if len(turns) > 1 else None,
        rounds=len(rounds),
        context=fmean(one.context for one in rounds),
        depths=dict(sorted(Counter(one.depth for one in rounds).items())),
    )


def _speed(rounds: Sequence[Round], rates: Sequence[float]) -> float:
    """Tokens a second for one request, with each kind of round at its median time.

    A round is credited with the mean length that `rates` give its depth. The luck of a few
    hundred draws would add 3% of noise to the tokens that were counted.
    """
    kinds: dict[tuple[int, int], list[float]] = {}
    for one in rounds:
        # A change of depth may cost more than a round that keeps it.
        kinds.setdefault((one.last_depth, one.depth), []).append(one.seconds)
    tokens = sum(1 + sum(rates[: one.depth]) for one in rounds)
    return tokens / sum(len(times) * median(times) for times in kinds.values())


def summarise_phase(passes: Sequence[Sequence[Step]], load: int) -> Phase:
    """`passes` must hold a steady round, and count time from the phase's start."""
    steps = [step for one in passes for step in one]
    rounds = [one for steps_of_pass in passes for one in steady_rounds(steps_of_pass, load)]
    depths = [one.depth for one in rounds]
    final = mode(depths[2 * len(depths) // 3 :])
    held = (i for i in range(len(rounds)) if depths[i : i + _WINDOW].count(final) >= _HOLDING)
    first = next((i for i in held if depths[i] == final), -1)
    return Phase(
        load=load,
        tokens_per_s=sum(step.tokens for step in steps) / steps[-1].ended,
        depth=final,
        settled_s=rounds[first].ended,
        trace=[(round(step.ended, 4), step.requests, step.drafts) for step in steps],
    )
