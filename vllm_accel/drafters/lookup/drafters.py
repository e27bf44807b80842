"""Lookup as a `Drafter`: beside another, or alone."""

import torch
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from vllm_accel.drafters.base import Drafter, VerifiedBatch
from vllm_accel.drafters.lookup.branches import Branches
from vllm_accel.drafters.lookup.inputs import Drafted
from vllm_accel.drafters.lookup.lookup import Lookup


class WithLookup:
    """Replaces a drafter's drafts where a span of earlier text is likelier to be right."""

    def __init__(
        self, drafter: Drafter, lookup: Lookup, draft_logits: DraftLogitsCache | None
    ) -> None:
        """`draft_logits` is where the drafter leaves its distribution, if it samples its drafts."""
        self._drafter, self._lookup, self._draft_logits = drafter, lookup, draft_logits

    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        drafts = self._drafter.draft(verified, depth)
        self.revise(verified, drafts, depth)
        return drafts

    def revise(
        self,
        verified: VerifiedBatch,
        drafts: torch.Tensor,
        depth: int,
        branches: Branches | None = None,
    ) -> None:
        """Replace some of the finished `drafts` in place, and fill a tree's `branches`."""
        step = _drafted(verified, drafts, depth)
        self._lookup.revise(step, verified.temperature, self._draft_logits, branches)

    def num_from_drafter(self) -> torch.Tensor:
        return self._lookup.num_from_drafter()

    def weights_changed(self) -> None:
        self._drafter.weights_changed()


class LookupAlone:
    """The drafter of a model that has none."""

    def __init__(self, lookup: Lookup, drafts: torch.Tensor) -> None:
        """It drafts into `drafts` [max_num_reqs, k]."""
        self._lookup, self._drafts = lookup, drafts

    def draft(
        self, verified: VerifiedBatch, depth: int, branches: Branches | None = None
    ) -> torch.Tensor:
        drafts = self._drafts[: verified.batch.num_reqs]
        self._lookup.draft(_drafted(verified, drafts, depth), branches)
        return drafts

    def weights_changed(self) -> None:
        pass


def _drafted(verified: VerifiedBatch, drafts: torch.Tensor, depth: int) -> Drafted:
    return Drafted(
        idx_mapping=verified.batch.idx_mapping,
        num_sampled=verified.num_sampled,
        num_rejected=verified.num_wrong,
        drafts=drafts,
        depth=depth,
    )
