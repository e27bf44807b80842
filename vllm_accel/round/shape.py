"""The static sizes of a round, which its graphs are keyed by."""

from dataclasses import dataclass, replace

from vllm_accel.scheduling.shape import DraftShape


@dataclass(frozen=True)
class RoundShape:
    rows: int  # requests, padding included
    verify_len: int  # tokens of each row in the target's pass: the last sampled one, and drafts
    draft_depth: int  # the longest run of drafts in a row
    num_loras: int = 0  # the count of active adapters that vLLM captures the target for

    @classmethod
    def of_chain(cls, rows: int, query_len: int, num_loras: int = 0) -> "RoundShape":
        return cls(rows, query_len, query_len - 1, num_loras)

    @property
    def num_tokens(self) -> int:
        return self.rows * self.verify_len

    @property
    def num_drafts(self) -> int:
        return self.verify_len - 1

    @property
    def drafts(self) -> DraftShape:
        return DraftShape(self.draft_depth, self.num_drafts)

    @property
    def is_tree(self) -> bool:
        return self.num_drafts > self.draft_depth

    @property
    def chain(self) -> "RoundShape":
        """The shape of the longest path through a tree."""
        return replace(self, verify_len=self.draft_depth + 1)

    @property
    def without_loras(self) -> "RoundShape":
        return replace(self, num_loras=0)
