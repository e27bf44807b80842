"""Counts of how each step ran."""

from collections import Counter, defaultdict
from typing import Any

from vllm.config import CUDAGraphMode

from vllm_accel.logger import logger

_MODE_NAMES = {
    CUDAGraphMode.FULL: "full",
    CUDAGraphMode.PIECEWISE: "piecewise",
    CUDAGraphMode.NONE: "eager",
}
# A step that holds a prompt is not meant to take the fast path.
PREFILL = "prefill"


class StepCounters:
    def __init__(self) -> None:
        self._serving = False
        self._steps: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._fallbacks: Counter[str] = Counter()
        self._depths: Counter[int] = Counter()
        self._trees: Counter[int] = Counter()
        self._host_waits = 0
        self._real_tokens = self._padded_tokens = 0

    def start(self) -> None:
        """Begin to count. Warm-up and capture run steps too, which are not the user's."""
        self._serving = True

    def step(self, role: str, mode: CUDAGraphMode) -> None:
        if self._serving:
            self._steps[role][_MODE_NAMES[mode]] += 1

    def fallback(self, reason: str) -> None:
        """Count a step that did not take the fast path."""
        if not self._serving:
            return
        if reason != PREFILL and reason not in self._fallbacks:
            logger.info("vllm_accel: some decode steps are off the fast path. Reason: %s", reason)
        self._fallbacks[reason] += 1

    def depth(self, depth: int) -> None:
        """Count a step that made `depth` drafts for each request."""
        if self._serving:
            self._depths[depth] += 1

    def tree(self, nodes: int) -> None:
        """Count a step that verified a tree of `nodes` drafts for each request."""
        if self._serving:
            self._trees[nodes] += 1

    def tokens(self, real: int, padded: int) -> None:
        """Count a pass of the target over `padded` rows, `real` of them the requests'."""
        if self._serving:
            self._real_tokens += real
            self._padded_tokens += padded

    def host_wait(self) -> None:
        if self._serving:
            self._host_waits += 1

    def decode_steps(self) -> tuple[int, int]:
        """How many took the fast path, and how many there were."""
        steps = self._depths.total()
        return steps - self._fallbacks.total(), steps - self._fallbacks[PREFILL]

    def as_dict(self) -> dict[str, Any]:
        return {
            "steps": {role: dict(modes) for role, modes in self._steps.items()},
            "fallbacks": dict(self._fallbacks),
            "depths": {str(depth): count for depth, count in sorted(self._depths.items())},
            "trees": {str(nodes): count for nodes, count in sorted(self._trees.items())},
            "target_tokens": {
                "real": self._real_tokens,
                "padding": self._padded_tokens - self._real_tokens,
            },
            "host_waits": self._host_waits,
        }
