"""Live acceptance by draft position."""

from collections.abc import Mapping, Sequence

# What is assumed before the first round. It counts as a few drafts, and fades like them.
FIRST_GUESS, FIRST_GUESS_WEIGHT = 0.7, 4.0
# A position with few trials is taken to behave like the one before it.
NEIGHBOUR_WEIGHT = 4.0
# Evidence halves after this many steps or this many drafted requests, whichever is sooner.
HALF_LIFE_STEPS, HALF_LIFE_DRAFTS = 256, 4096


class Acceptance:
    def __init__(self, max_depth: int) -> None:
        # A position is tried when every draft before it was accepted.
        self._tried = [FIRST_GUESS_WEIGHT] + [0.0] * (max_depth - 1)
        self._accepted = [FIRST_GUESS * FIRST_GUESS_WEIGHT] + [0.0] * (max_depth - 1)

    @property
    def evidence(self) -> float:
        """How many drafted requests the estimate rests on."""
        return self._tried[0]

    def observe(self, results: Mapping[tuple[int, int], int]) -> None:
        """Add one step: how many requests had each (drafts, accepted drafts)."""
        self._fade(0.5 ** max(1 / HALF_LIFE_STEPS, sum(results.values()) / HALF_LIFE_DRAFTS))
        for (drafted, accepted), count in results.items():
            for position in range(min(accepted + 1, drafted)):
                self._tried[position] += count
                if position < accepted:
                    self._accepted[position] += count

    def add_trials(self, tried: Sequence[int], accepted: Sequence[int], half_lives: float) -> None:
        """Add counts by position, and let the older ones fade by at least `half_lives`."""
        if tried[0]:  # else the evidence could fade to nothing
            self._fade(0.5 ** max(half_lives, tried[0] / HALF_LIFE_DRAFTS))
        self._tried = [old + new for old, new in zip(self._tried, tried, strict=True)]
        self._accepted = [old + new for old, new in zip(self._accepted, accepted, strict=True)]

    def forget(self, keep: float) -> None:
        """Let old evidence count as `keep` requests at most."""
        self._fade(min(1.0, keep / self.evidence))

    def tokens_by_depth(self) -> list[float]:
        """The tokens that one request is expected to get from a round of each depth."""
        tokens, reach, rate = [1.0], 1.0, self._accepted[0] / self._tried[0]
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rate = (accepted + NEIGHBOUR_WEIGHT * rate) / (tried + NEIGHBOUR_WEIGHT)
            reach *= rate
            tokens.append(tokens[-1] + reach)
        return tokens

    def _fade(self, factor: float) -> None:
        self._tried = [count * factor for count in self._tried]
        self._accepted = [count * factor for count in self._accepted]
