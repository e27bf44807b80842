"""Chooses each step's draft depth, for the most tokens a second. Pure: no clock, no device.

A "depth" beyond `max_depth` stands for a tree of that many nodes, `max_depth` deep.
"""

from collections.abc import Sequence
from math import sqrt

from vllm_accel.scheduling.acceptance import HALF_LIFE_STEPS, Acceptance
from vllm_accel.scheduling.costs import SHORT_ROUND, CostModel, CostTable, Load
from vllm_accel.scheduling.prompts import PromptRate
from vllm_accel.scheduling.trees import LOOKUP_FIRST_GUESS, TreeGain

# Another depth must promise this much more, and more again while acceptance is uncertain.
MARGIN, UNCERTAINTY = 0.01, 0.15
# A depth is kept for this many steps, enough to measure it, unless it is clearly wrong.
DWELL_STEPS, CLEAR_GAIN = 12, 0.15
# A short round's time is uncertain by about this much, so a tree must gain more to replace it.
SHORT_TREE_MARGIN = 0.1
# A small model's steps wait for the host, so the rates are not worked out in every one.
RATES_STEPS = 4
# Depth 0 learns nothing about acceptance, so now and then this many requests draft once.
PROBE_DRAFTS = 16
# Probes may cost this share of the time.
PROBE_BUDGET, MIN_PROBE_GAP = 0.005, 128
# At depth 0, lookup's trials fade this fast, so that drafting resumes soon after copying does.
IDLE_HALF_LIFE_STEPS = 24


class DepthPolicy:
    def __init__(self, max_depth: int, table: CostTable) -> None:
        self.max_depth = max_depth
        self.acceptance = Acceptance(max_depth)
        self.tree_gain = TreeGain(max_depth)
        self.prompt_rate = PromptRate()
        self.costs = CostModel(table)
        self.depth: int | None = None  # the settled depth; a probe does not change it
        self.has_trials = False  # if so, it needs neither verified drafts nor probes
        self._last_rates: dict[int, float] = {}
        self._last_case: object = None
        self._steps = self._steps_held = 0
        self._steps_since_probe = 0
        self._probe_drafts_left = 0

    def choose(self, load: Load, trees: bool = False) -> int:
        """The number of drafts to make for the next step."""
        self.tree_gain.fade()
        self._steps += 1
        case = (load.requests, trees, self.costs, self._steps // RATES_STEPS)
        if case != self._last_case:
            self._last_case, self._last_rates = case, self._rates(load, trees)
        if not (rates := self._last_rates):
            return 0  # a batch beyond every graph
        best = max(rates, key=rates.__getitem__)

        self._steps_held += 1
        if self.depth not in rates or rates[best] > rates[self.depth] * (1 + self._margin()):
            self.depth, self._steps_held = best, 0
            self._steps_since_probe = self._probe_drafts_left = 0
        assert self.depth is not None
        if self.depth == 0 and 1 in rates and self._probe(load, 1 - rates[1] / rates[0]):
            return 1
        return self.depth

    def observe_trials(self, tried: Sequence[int], accepted: Sequence[int], steps: int) -> None:
        """Add what the deepest drafts would have gained in these steps, verified or not."""
        self.has_trials = True
        self.tree_gain.first_guess = LOOKUP_FIRST_GUESS  # Only lookup alone has trials.
        half_life = HALF_LIFE_STEPS if self.depth else IDLE_HALF_LIFE_STEPS
        self.acceptance.add_trials(tried, accepted, steps / half_life)

    def _rates(self, load: Load, trees: bool) -> dict[int, float]:
        """A request's tokens for each second that decoding takes, by depth."""
        chains, rates = self.acceptance.tokens_by_depth(), {}
        for depth, seconds in self.costs.seconds_by_depth(load).items():
            chain = min(depth, self.max_depth)
            share, tokens = self.prompt_rate.share(chains[chain]), chains[chain]
            if depth > chain and not trees:
                continue
            if depth > chain:  # A step with a prompt verifies the chain, and drafts no tree.
                tokens += self.tree_gain.more_tokens(depth, tokens) * (1 - share) ** 2
                if seconds < SHORT_ROUND:
                    tokens /= 1 + SHORT_TREE_MARGIN
            saved = share * self.costs.saved_beside_a_prompt(load.requests, chain)
            rates[depth] = tokens / max(seconds - saved, seconds / 4)
        return rates

    def _margin(self) -> float:
        margin = MARGIN + UNCERTAINTY / sqrt(self.acceptance.evidence)
        return margin if self._steps_held >= DWELL_STEPS else margin + CLEAR_GAIN

    def _probe(self, load: Load, loss: float) -> bool:
        """Whether this step drafts to learn. Each that does wastes `loss` of its time."""
        if self.has_trials:
            return False
        if self._probe_drafts_left <= 0:
            self._steps_since_probe += 1
            probe_steps = max(1, PROBE_DRAFTS / load.requests)
            if self._steps_since_probe < max(MIN_PROBE_GAP, probe_steps * loss / PROBE_BUDGET):
                return False
            self._steps_since_probe, self._probe_drafts_left = 0, PROBE_DRAFTS
            self.acceptance.forget(keep=2 * PROBE_DRAFTS)
        self._probe_drafts_left -= load.requests
        return True
