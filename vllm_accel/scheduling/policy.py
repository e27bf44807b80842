"""Chooses each step's drafts, for the most tokens a second. Pure: no clock, no device."""

from collections.abc import Sequence
from math import ceil, sqrt

from vllm_accel.scheduling.acceptance import HALF_LIFE_STEPS, Acceptance
from vllm_accel.scheduling.costs import WINDOW, CostModel, CostTable, Load
from vllm_accel.scheduling.prompts import PromptRate
from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape
from vllm_accel.scheduling.trees import TreeGain

# Another shape must promise this much more, and more again while acceptance is uncertain.
MARGIN, UNCERTAINTY = 0.01, 0.15
# A shape is kept until live rounds have timed it, unless another promises this much more. Prompts
# can prevent every timing, so it is kept for no more than this many steps.
CLEAR_GAIN, MAX_DWELL_STEPS = 0.15, 48
# A small model's steps wait for the host, so the rates are not worked out in every one.
RATES_STEPS = 4
# Depth 0 learns nothing about acceptance, so now and then this many requests draft once.
PROBE_DRAFTS = 16
# A probe of this many steps times its shape. The first few steps after a change are not steady.
TIMING_STEPS = 2 * WINDOW
# A deeper round can cost far more than the table says, so it is timed only for this many more
# tokens. Otherwise a full server with a useless drafter loses over 2%.
WORTH_TIMING = 0.1
# Probes may cost this share of the time.
PROBE_BUDGET, MIN_PROBE_GAP = 0.005, 128
# At depth 0, lookup's trials fade this fast, so that drafting resumes soon after copying does.
IDLE_HALF_LIFE_STEPS = 24


class DepthPolicy:
    def __init__(self, max_depth: int, table: CostTable, steps_per_choice: int = 1) -> None:
        self.max_depth = max_depth
        self.acceptance = Acceptance(max_depth)
        self.tree_gain = TreeGain()
        self.prompt_rate = PromptRate()
        self.costs = CostModel(table)
        self.shape: DraftShape | None = None  # the settled shape; a probe does not change it
        self.has_trials = False  # if so, acceptance is known without verifying any draft
        self._steps_per_choice = steps_per_choice
        self._rates: dict[DraftShape, float] = {}
        self._rates_case: object = None
        self._steps = 0
        self._dwell_until = 0
        self._probe_shape = NO_DRAFTS
        self._probe_until = 0  # also the step from which the gap to the next probe counts
        self._next_probe_check = 0

    def choose(self, load: Load, trees: bool = False) -> DraftShape:
        """What to draft for the next step."""
        self.tree_gain.fade()
        self._steps += self._steps_per_choice
        case = (load.requests, trees, self.costs, self._steps // RATES_STEPS)
        if case != self._rates_case:
            self._rates_case, self._rates = case, self._work_out_rates(load, trees)
        if not (rates := self._rates):
            return NO_DRAFTS  # a batch beyond every graph

        if self.costs.last_timed == self.shape:
            self._dwell_until = 0
        margin = self._margin() + (CLEAR_GAIN if self._steps < self._dwell_until else 0)
        best = max(rates, key=rates.__getitem__)
        if self.shape not in rates or rates[best] > rates[self.shape] * (1 + margin):
            self.shape, self._dwell_until = best, self._steps + MAX_DWELL_STEPS
            self._probe_until = self._steps
        assert self.shape is not None
        if self._steps >= max(self._probe_until + MIN_PROBE_GAP, self._next_probe_check):
            self._consider_probe(load, self.shape)
        if self._steps < self._probe_until and self._probe_shape in rates:
            return self._probe_shape
        return self.shape

    def observe_trials(self, tried: Sequence[int], accepted: Sequence[int], steps: int) -> None:
        """Add what the deepest drafts would have gained in these steps, verified or not."""
        self.has_trials = True
        half_life = IDLE_HALF_LIFE_STEPS if self.shape in (None, NO_DRAFTS) else HALF_LIFE_STEPS
        self.acceptance.add_trials(tried, accepted, steps / half_life)

    def _work_out_rates(self, load: Load, trees: bool) -> dict[DraftShape, float]:
        """A request's tokens for each second that decoding takes."""
        chains, rates = self.acceptance.tokens_by_depth(), {}
        for shape, seconds in self.costs.seconds_by_shape(load).items():
            tokens = chains[shape.depth]
            share = self.prompt_rate.share(tokens)
            if shape.is_tree:
                if not trees:
                    break
                # A step with a prompt verifies the chain, and drafts no tree.
                tokens += self.tree_gain.more_tokens(shape, tokens) * (1 - share) ** 2
            saved = share * self.costs.saved_beside_a_prompt(load.requests, shape.depth)
            rates[shape] = tokens / max(seconds - saved, seconds / 4)
        return rates

    def _margin(self) -> float:
        return MARGIN + UNCERTAINTY / sqrt(self.acceptance.evidence)

    def _consider_probe(self, load: Load, settled: DraftShape) -> None:
        """Start a probe if there is something to learn, and the budget has room for it."""
        self._next_probe_check = self._steps + TIMING_STEPS
        shape, steps = self._untimed_neighbour(load, settled), TIMING_STEPS
        needs_drafts = settled == NO_DRAFTS and not self.has_trials
        if needs_drafts:
            steps = max(ceil(PROBE_DRAFTS / load.requests), TIMING_STEPS if shape else 0)
            shape = DraftShape.chain(1)
        if shape is None or shape not in self._rates:
            return
        wasted_steps = max(steps, self._steps_per_choice) * (
            1 - self._rates[shape] / self._rates[settled]
        )
        if wasted_steps > PROBE_BUDGET * (self._steps - self._probe_until):
            return
        self._probe_shape, self._probe_until = shape, self._steps + steps
        if needs_drafts:
            self.acceptance.forget(keep=2 * PROBE_DRAFTS)

    def _untimed_neighbour(self, load: Load, settled: DraftShape) -> DraftShape | None:
        """The next shape up or down, if it would win were the start-up table wrong about it."""
        if not self.costs.was_timed(load, settled):
            return None
        shapes, tokens = list(self._rates), self.acceptance.tokens_by_depth()
        index = shapes.index(settled)
        neighbours = shapes[max(index - 1, 0) : index]
        for larger in shapes[index + 1 : index + 2]:
            if tokens[larger.depth] > tokens[settled.depth] * (1 + WORTH_TIMING):
                neighbours.append(larger)
        untimed = [shape for shape in neighbours if not self.costs.was_timed(load, shape)]
        return max(untimed, key=self._rates.__getitem__, default=None)
