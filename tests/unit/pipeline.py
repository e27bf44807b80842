"""A made-up engine, whose host launches each step while its device runs the one before."""

import random
from collections import Counter
from dataclasses import dataclass, field

from vllm_accel.scheduling.costs import Load
from vllm_accel.scheduling.shape import DraftShape

SHAPES = [DraftShape(min(nodes, 7), nodes) for nodes in (0, 1, 2, 3, 5, 7, 15, 31, 63)]
# The share of the host's work that comes before its wait for the last step's tokens.
LAUNCH_SHARE = 0.6


@dataclass(frozen=True)
class Model:
    device_ms: tuple  # a round of each of `SHAPES`
    reached: tuple  # the chance that the draft at each position is accepted
    tree_gain: tuple  # of each tree, as a share of its chain's tokens
    has_trials: bool = False

    def table(self, spoil=lambda shape, seconds: seconds):
        return {
            shape: [(8, spoil(shape, ms / 1000))]
            for shape, ms in zip(SHAPES, self.device_ms, strict=True)
        }


# The times of SmolLM2-135M were recorded on an H200: with the example drafter, and lookup alone.
PAIR = Model(
    device_ms=(0.56, 0.61, 0.67, 0.74, 0.85, 0.97, 1.1, 1.2, 1.4),
    reached=(0.5, 0.24, 0.11, 0.06, 0.04, 0.03, 0.02),
    tree_gain=(0.14, 0.24, 0.32),
)
LOOKUP = Model(
    device_ms=(0.54, 0.54, 0.55, 0.55, 0.57, 0.57, 0.7, 0.77, 0.77),
    reached=(0.22, 0.11, 0.07, 0.05, 0.04, 0.035, 0.03),
    tree_gain=(0.04, 0.07, 0.09),
    has_trials=True,
)


@dataclass
class Host:
    ms: float  # for a usual step
    burst_chance: float = 0.004  # that a step begins a slow spell
    stall_chance: float = 0.02
    _slow_steps: int = 0

    def seconds(self, rng):
        if rng.random() < self.burst_chance:
            self._slow_steps = rng.randint(10, 50)
        self._slow_steps -= 1
        ms = self.ms * rng.lognormvariate(0, 0.1) * (1.7 if self._slow_steps > 0 else 1)
        return (ms + (1 if rng.random() < self.stall_chance else 0)) / 1000


@dataclass
class Engine:
    model: Model
    host: Host
    seed: int = 0
    requests: int = 1
    reports_waits: bool = True
    choices: list = field(default_factory=list)

    def run(self, policy, steps):
        """Returns a request's expected tokens a second."""
        rng, load = random.Random(self.seed), Load(self.requests, 200)
        drafts_rng = random.Random(self.seed + 1000)
        device_ms = dict(zip(SHAPES, self.model.device_ms, strict=True))
        now = device_free = last_output = tokens = 0.0
        shapes = [SHAPES[0]] * 3  # the latest choices
        for step in range(steps):
            shapes = [*shapes[-3:], policy.choose(load, True)]
            self.choices.append(shapes[-1])
            # A step verifies the last choice and drafts this one. A change reloads the batch.
            work = self.host.seconds(rng) * (1 if len(set(shapes[-3:])) == 1 else 1.5)
            now += LAUNCH_SHARE * work
            waited = max(device_free - now, 0.0)
            device_free = max(device_free, now) + device_ms[max(shapes[-2:])] / 1000
            now += waited
            # The output is that of the step before.
            if len(set(shapes[:-1])) == 1:
                reported = waited if self.reports_waits else None
                policy.costs.observe(load, shapes[-2], now - last_output, reported)
            last_output, now = now, now + (1 - LAUNCH_SHARE) * work
            tokens += self._verify(policy, shapes[-2], step, drafts_rng)
        return tokens / now

    def _verify(self, policy, shape, step, rng):
        reached = self.model.reached
        draws = [rng.random() for _ in range(self.requests)]
        accepted = [sum(draw < rate for rate in reached[: shape.depth]) for draw in draws]
        if self.model.has_trials:
            if step % 8 == 0:
                counts = [8 * self.requests * rate for rate in (1, *reached)]
                policy.observe_trials(counts[:-1], counts[1:], 8)
        elif shape.depth:
            policy.acceptance.observe(Counter((shape.depth, count) for count in accepted))
        tokens = 1 + sum(reached[: shape.depth])
        if shape.is_tree:
            gain = self.model.tree_gain[SHAPES.index(shape) - SHAPES.index(DraftShape(7, 15))]
            chain_tokens = self.requests + sum(accepted)
            more = sum(rng.random() < gain * tokens for _ in draws)
            policy.tree_gain.observe(shape, chain_tokens + more, chain_tokens)
            tokens *= 1 + gain
        return tokens

    def best_fixed(self, steps):
        """The tokens a second of the best shape, were it known beforehand."""
        return max(self.run(_Fixed(shape), steps) for shape in SHAPES)


class _Fixed:
    """A policy that has one choice, and ignores all that it is told."""

    def __init__(self, shape):
        self.choose = lambda *_: shape
        self.costs = self.acceptance = self.tree_gain = self

    def observe(self, *_):
        pass

    observe_trials = observe
