"""What a request drafts in one round."""

from typing import NamedTuple


class DraftShape(NamedTuple):
    """Shapes sort from the cheapest to the dearest, because every tree has the full depth."""

    depth: int  # the longest run of drafts
    nodes: int  # all of the drafts

    @classmethod
    def chain(cls, depth: int) -> "DraftShape":
        return cls(depth, depth)

    @property
    def is_tree(self) -> bool:
        return self.nodes > self.depth


NO_DRAFTS = DraftShape.chain(0)
