"""How much further a tree is accepted than the chain inside it."""

from math import log2

from vllm_accel.scheduling.shape import DraftShape

# A tree of four times the chain's tokens yields this much more, until rounds show otherwise.
# That guess counts as a few rounds' tokens and never fades, so trees get tried again.
FIRST_GUESS, FIRST_GUESS_WEIGHT = 0.25, 40.0
# With no table of successors, lookup has branches only where the text has several matches.
LOOKUP_FIRST_GUESS = 0.1
HALF_LIFE_STEPS = 2048
# Published and measured gains grow with the doublings of the size to about this power.
_POWER = 0.75
# Where a chain is hardly ever accepted, as lookup's is on new text, a tree is not worth trying.
MOST_GAIN_PER_ACCEPTED_DRAFT = 2.0
# About what laying out, drafting and walking a tree add to a round on an H100, and the most that
# the smallest tree yields over its chain.
_TREE_SECONDS, _MOST_RATIO = 0.0005, 1.3


def can_pay(chain_pass_seconds: float, tree_pass_seconds: float) -> bool:
    """Not where the target's pass is short, nor where each node reads more experts."""
    return tree_pass_seconds + _TREE_SECONDS < chain_pass_seconds * _MOST_RATIO


class TreeGain:
    def __init__(self) -> None:
        self.first_guess = FIRST_GUESS
        self._gained = self._weight = 0.0

    def observe(self, tree: DraftShape, tokens: int, chain_tokens: int) -> None:
        """Add a step whose trees gave `tokens`, where their chains would have given fewer."""
        self._gained += tokens - chain_tokens
        self._weight += chain_tokens * _relative_gain(tree)

    def fade(self) -> None:
        """Call it once in each step."""
        factor = 0.5 ** (1 / HALF_LIFE_STEPS)
        self._gained, self._weight = self._gained * factor, self._weight * factor

    def ratio(self, tree: DraftShape) -> float:
        gain = (self._gained + self.first_guess * FIRST_GUESS_WEIGHT) / (
            self._weight + FIRST_GUESS_WEIGHT
        )
        return 1 + gain * _relative_gain(tree)

    def more_tokens(self, tree: DraftShape, chain_tokens: float) -> float:
        """What a round's tree adds for one request, to the tokens that its chain gives."""
        most = MOST_GAIN_PER_ACCEPTED_DRAFT * (chain_tokens - 1)
        return min(chain_tokens * (self.ratio(tree) - 1), most)


def _relative_gain(tree: DraftShape) -> float:
    """Against a tree of four times the chain's tokens."""
    return float((log2((tree.nodes + 1) / (tree.depth + 1)) / 2) ** _POWER)
