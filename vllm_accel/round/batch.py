"""The requests of a round."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_accel.round.sampling import Sampling
from vllm_accel.round.shape import RoundShape
from vllm_accel.scheduling.shape import DraftShape

UNEVEN_DRAFTS = "uneven or changing draft counts"


class OffFastPath(Exception):
    """A round cannot take this step. The message is the reason that the metrics count."""


@dataclass(frozen=True, eq=False)
class RoundBatch:
    """Steps share one until a request joins or leaves."""

    num_scheduled_tokens: dict[str, int]
    next_depth: int  # how many drafts the scheduler will verify in the next step
    req_ids: list[str]
    idx_mapping: np.ndarray  # [num_reqs]
    num_drafts: np.ndarray  # [num_reqs], at most the shape's depth
    shape: RoundShape
    allowed_nodes: int  # the largest tree that the scheduler has reserved slots for
    drafted_nodes: int  # of the trees that this round drafts, or 0 for chains
    level: Sampling
    num_logprobs: int | None
    has_grammar: bool
    # Why vLLM's sampler must run in place of the verify graph, if it must.
    eager_sampler_reason: str | None

    @cached_property
    def draft_shape(self) -> RoundShape:
        """The shape of the round that this one drafts for."""
        depth = self.shape.drafts.depth
        return RoundShape(self.shape.rows, DraftShape(depth, self.drafted_nodes or depth))

    @cached_property
    def lacks_drafts(self) -> bool:
        """Whether some row is padded with missing drafts."""
        return bool((self.num_drafts < self.shape.drafts.depth).any())

    @cached_property
    def is_steady(self) -> bool:
        """Whether the next step can use this batch again, if it schedules the same tokens."""
        return not self.lacks_drafts and self.shape.without_loras == self.draft_shape


def changes_requests(step: SchedulerOutput) -> bool:
    """Whether the runner must record more of `step` than its requests' new lengths."""
    return bool(
        any(step.scheduled_cached_reqs.new_block_ids)
        or step.scheduled_new_reqs
        or step.finished_req_ids
        or step.preempted_req_ids
        or step.new_block_ids_to_zero
        or step.kv_cache_block_copies
        or step.free_encoder_mm_hashes
        or step.encoder_input_updates
    )
