"""Chooses each step's draft depth, for the most tokens a second. Pure: no clock, no device."""

from math import sqrt

from vllm_accel.scheduling.acceptance import Acceptance
from vllm_accel.scheduling.costs import CostModel, CostTable, Load

# Another depth must promise this much more, and more again while acceptance is uncertain.
MARGIN, UNCERTAINTY = 0.01, 0.15
# A depth is kept for this many steps, enough to measure it, unless it is clearly wrong.
DWELL_STEPS, CLEAR_GAIN = 12, 0.15
# Depth 0 learns nothing about acceptance, so now and then this many requests draft once.
PROBE_DRAFTS = 16
# Probes may cost this share of the time. Each also takes two steps out of the round graph.
PROBE_BUDGET, MIN_PROBE_GAP = 0.005, 128


class DepthPolicy:
    def __init__(self, max_depth: int, table: CostTable) -> None:
        self.acceptance = Acceptance(max_depth)
        self.costs = CostModel(table)
        self.depth: int | None = None  # the settled depth; a probe does not change it
        self._steps_held = 0
        self._steps_since_probe = 0
        self._probe_drafts_left = 0

    def choose(self, load: Load) -> int:
        """The number of drafts to make for the next step."""
        seconds = self.costs.seconds_by_depth(load)
        if not seconds:
            return 0  # a batch beyond every graph
        tokens = self.acceptance.tokens_by_depth()
        rates = {depth: tokens[depth] / cost for depth, cost in seconds.items()}
        best = max(rates, key=rates.__getitem__)

        self._steps_held += 1
        if self.depth not in rates or rates[best] > rates[self.depth] * (1 + self._margin()):
            self.depth, self._steps_held = best, 0
            self._steps_since_probe = self._probe_drafts_left = 0
        assert self.depth is not None
        if self.depth == 0 and 1 in rates and self._probe(load, 1 - rates[1] / rates[0]):
            return 1
        return self.depth

    def _margin(self) -> float:
        margin = MARGIN + UNCERTAINTY / sqrt(self.acceptance.evidence)
        return margin if self._steps_held >= DWELL_STEPS else margin + CLEAR_GAIN

    def _probe(self, load: Load, loss: float) -> bool:
        """Whether this step drafts to learn. Each that does wastes `loss` of its time."""
        if self._probe_drafts_left <= 0:
            self._steps_since_probe += 1
            probe_steps = max(1, PROBE_DRAFTS / load.requests)
            if self._steps_since_probe < max(MIN_PROBE_GAP, probe_steps * loss / PROBE_BUDGET):
                return False
            self._steps_since_probe, self._probe_drafts_left = 0, PROBE_DRAFTS
            self.acceptance.forget(keep=2 * PROBE_DRAFTS)
        self._probe_drafts_left -= load.requests
        return True
