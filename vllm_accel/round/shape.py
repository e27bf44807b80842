"""The static sizes of a round, which its graphs are keyed by."""

from dataclasses import dataclass, replace
from functools import cached_property

from vllm_accel.scheduling.shape import DraftShape


@dataclass(frozen=True)
class RoundShape:
    """The derived sizes are cached because every round reads them."""

    rows: int  # requests, padding included
    drafts: DraftShape  # of each row
    num_loras: int = 0  # the count of active adapters that vLLM captures the target for

    @classmethod
    def of_chain(cls, rows: int, query_len: int, num_loras: int = 0) -> "RoundShape":
        return cls(rows, DraftShape.chain(query_len - 1), num_loras)

    @cached_property
    def verify_len(self) -> int:
        """A row's tokens in the target's pass: the last sampled one, and the drafts."""
        return 1 + self.drafts.nodes

    @cached_property
    def num_tokens(self) -> int:
        return self.rows * self.verify_len

    @cached_property
    def is_tree(self) -> bool:
        return self.drafts.is_tree

    @cached_property
    def chain(self) -> "RoundShape":
        """The shape of the longest path through a tree."""
        return replace(self, drafts=DraftShape.chain(self.drafts.depth))

    @cached_property
    def without_loras(self) -> "RoundShape":
        return replace(self, num_loras=0)
