"""Exact sequence lengths on the host, for devices whose attention reads them there.

Under asynchronous scheduling the host runs ahead of verification, so it knows only an upper
bound: it assumes that every draft was accepted. The rejected counts are copied back right
after sampling and awaited as late as possible, when the drafter's work is already queued.
That one wait also serves the next pass of the target.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vllm_accel.backends.base import Lengths


class _PendingRejections(NamedTuple):
    idx_mapping: np.ndarray  # [num_reqs]
    num_rejected: np.ndarray  # [num_reqs], valid after `wait`
    wait: Callable[[], None]


class HostLengths:
    """A `LengthSource` for the step in progress."""

    def __init__(self, max_num_reqs: int, max_model_len: int, on_wait: Callable[[], None]) -> None:
        self.max_model_len = max_model_len
        self._on_wait = on_wait
        # [max_num_reqs] tokens in the cache after the step, less the rejected ones that are known.
        self._cached = np.zeros(max_num_reqs, dtype=np.int32)
        self._pending: _PendingRejections | None = None
        self._idx_mapping: np.ndarray | None = None  # None for a dummy batch
        self._query_lens = np.zeros(0, dtype=np.int32)
        self._seq_lens: np.ndarray | None = None
        self._drafting_dummies: int | None = None  # None for all

    def add_request(self, req_idx: int, num_computed_tokens: int) -> None:
        # Otherwise this request would be charged the rejections of the last one at its index.
        self._apply_rejections()
        self._cached[req_idx] = num_computed_tokens

    def begin_step(self, idx_mapping: np.ndarray, query_lens: np.ndarray) -> None:
        self._cached[idx_mapping] += query_lens
        self._idx_mapping, self._query_lens, self._seq_lens = idx_mapping, query_lens, None

    def begin_dummy_step(self, query_lens: np.ndarray) -> None:
        """A batch of requests that have no context and no index."""
        self._idx_mapping, self._query_lens, self._seq_lens = None, query_lens, query_lens
        self._drafting_dummies = None

    def draft_for_dummies(self, num_reqs: int) -> None:
        """An idle data-parallel rank fills the target's graph, but drafts only for `num_reqs`."""
        self._drafting_dummies = num_reqs

    def expect_rejections(self, num_rejected: np.ndarray, wait: Callable[[], None]) -> None:
        """This step's rejected counts are on their way to the host."""
        assert self._idx_mapping is not None
        self._target_seq_lens()  # the drafter's prefill still covers the rejected tokens
        self._pending = _PendingRejections(self._idx_mapping, num_rejected, wait)

    def __call__(self, draft_step: int) -> Lengths:
        if draft_step == 0:
            return Lengths(self._query_lens, self._target_seq_lens())
        if self._idx_mapping is None:
            verified = self._query_lens[: self._drafting_dummies]
        else:
            self._apply_rejections()
            verified = self._cached[self._idx_mapping]
        if draft_step < 0:  # One pass over a whole block; see `block_step`.
            query_len = num_drafted = -draft_step
        else:
            query_len, num_drafted = 1, draft_step
        seq_lens = np.minimum(verified + num_drafted, self.max_model_len)
        return Lengths(np.full_like(verified, query_len), seq_lens)

    def _target_seq_lens(self) -> np.ndarray:
        if self._seq_lens is None:
            self._apply_rejections()
            self._seq_lens = self._cached[self._idx_mapping]
        return self._seq_lens

    def _apply_rejections(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.wait()
            self._on_wait()
            self._cached[pending.idx_mapping] -= pending.num_rejected
