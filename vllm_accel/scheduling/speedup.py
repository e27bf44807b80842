"""What speculation gains, by the same costs that choose the depth."""

from collections.abc import Mapping

from vllm_accel.logger import logger
from vllm_accel.scheduling.acceptance import Acceptance
from vllm_accel.scheduling.costs import NO_TIME
from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape

# Below this, a first draft is wasted too often for any load to pay for it.
RARE_ACCEPTANCE = 0.25
# A stay at depth 0 of this many steps has had time for a probe or two.
LONG_STAY_STEPS = 1024


class SpeedupTotals:
    """Of steady decode steps: their time, and the time that their tokens would take at depth 0."""

    def __init__(self) -> None:
        self.seconds = self.seconds_at_depth_0 = 0.0

    def add(
        self, seconds: Mapping[DraftShape, float], shape: DraftShape, tokens_each: float
    ) -> None:
        plain, drafted = seconds.get(NO_DRAFTS, 0.0), seconds.get(shape, 0.0)
        if min(plain, drafted) > NO_TIME:
            self.seconds += drafted
            self.seconds_at_depth_0 += tokens_each * plain


class RareAcceptanceWarning:
    """Depth 0 is also right under heavy load, so only a low acceptance is worth a line."""

    def __init__(self, drafter: str) -> None:
        self._drafter, self._steps, self._said = drafter, 0, False

    def observe(self, shape: DraftShape | None, acceptance: Acceptance) -> None:
        self._steps = self._steps + 1 if shape == NO_DRAFTS else 0
        if self._said or self._steps < LONG_STAY_STEPS:
            return
        self._steps = 0
        if (rate := acceptance.tokens_by_depth()[1] - 1) < RARE_ACCEPTANCE:
            self._said = True
            logger.warning(
                "vllm_accel: only %.0f%% of the first drafts of %r are accepted, so method auto "
                "stays at depth 0. Check that the drafter was trained for this model and for "
                "this kind of text.",
                100 * rate,
                self._drafter,
            )
