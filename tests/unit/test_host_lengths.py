import numpy as np
import pytest

from vllm_accel.round.host_lengths import HostLengths

SLOTS, K, MAX_LEN = 4, 3, 10_000


class Copy:
    """Rejected counts that hold rubbish until someone waits for them."""

    def __init__(self, values):
        self.values, self.host = values, np.full_like(values, 999)

    def wait(self):
        self.host[:] = self.values


@pytest.mark.parametrize("seed", range(20))
def test_lengths_are_exact_with_one_wait_a_step(seed):
    rng = np.random.default_rng(seed)
    waits = []
    lengths = HostLengths(SLOTS, MAX_LEN, lambda: waits.append(1))
    truth = np.zeros(SLOTS, dtype=np.int32)
    for step in range(50):
        for slot in np.flatnonzero(rng.random(SLOTS) < 0.15):
            truth[slot] = rng.integers(50)
            lengths.add_request(slot, truth[slot])
        slots = rng.permutation(SLOTS)[: rng.integers(1, SLOTS + 1)]
        query_lens = np.full(len(slots), K + 1, dtype=np.int32)
        lengths.begin_step(slots, query_lens)
        with_drafts = truth[slots] + query_lens
        assert lengths(0).seq_lens.tolist() == with_drafts.tolist()

        copy = Copy(rng.integers(K + 1, size=len(slots), dtype=np.int32))
        lengths.expect_rejections(copy.host, copy.wait)
        truth[slots] = with_drafts - copy.values
        before = len(waits)
        assert lengths(0).seq_lens.tolist() == with_drafts.tolist()
        assert len(waits) == before, "draft prefill must be queued before the wait"
        for draft_step in range(1, rng.integers(1, K + 1)):  # k = 1 has no decode step
            assert lengths(draft_step).seq_lens.tolist() == (truth[slots] + draft_step).tolist()
            assert lengths(draft_step).query_lens.tolist() == [1] * len(slots)
        assert len(waits) <= step + 1


def test_draft_steps_stop_at_the_model_length():
    lengths = HostLengths(1, 10, lambda: None)
    lengths.add_request(0, 8)
    lengths.begin_step(np.array([0]), np.array([1], dtype=np.int32))
    assert [lengths(step).seq_lens[0] for step in range(4)] == [9, 10, 10, 10]


def test_a_dummy_step_leaves_real_requests_alone():
    lengths = HostLengths(1, 100, lambda: None)
    lengths.add_request(0, 8)
    lengths.begin_dummy_step(np.array([4], dtype=np.int32))
    assert (lengths(0).seq_lens[0], lengths(2).seq_lens[0]) == (4, 6)
    lengths.begin_step(np.array([0]), np.array([1], dtype=np.int32))
    assert lengths(0).seq_lens[0] == 9


def test_an_idle_rank_drafts_for_no_more_requests_than_the_busy_ones():
    lengths = HostLengths(4, 100, lambda: None)
    lengths.begin_dummy_step(np.full(4, 2, dtype=np.int32))
    lengths.draft_for_dummies(3)
    assert [len(lengths(step).seq_lens) for step in range(3)] == [4, 3, 3]
    lengths.begin_dummy_step(np.full(4, 2, dtype=np.int32))
    assert len(lengths(1).seq_lens) == 4
