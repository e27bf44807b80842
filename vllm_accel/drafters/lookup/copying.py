"""With no drafter, copies the best span's continuation, and scores the last one against the reply.

The score needs no verification: a draft would have been accepted if it is the token that came. So
it is kept at every depth, 0 included, as if each round had verified all k drafts.
"""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.lookup.choice import (
    DEPTH,
    NEXT_POSITION,
    RECORD_SIZE,
    Chooser,
    count_drafts,
)
from vllm_accel.drafters.lookup.inputs import Drafted, History
from vllm_accel.drafters.lookup.search import MAX_SPLITS, POSITIONS


@triton.jit(do_not_specialize=["depth", "splits"])
def _copy_kernel(
    idx_mapping_ptr,  # [rows]
    num_sampled_ptr,  # [rows]
    num_rejected_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    history_ptr,  # [max_num_reqs, width]
    lengths_ptr,  # [max_num_reqs]
    keys_ptr,  # [rows, splits, 2, STEPS]
    records_ptr,  # [max_num_reqs, RECORD_SIZE]
    counts_ptr,  # [max_num_reqs, drafter or lookup, verified or accepted]
    guesses_ptr,  # [max_num_reqs, GUESSES]
    trials_ptr,  # [max_num_reqs, tried or accepted, GUESSES]
    k,
    width,
    vocab_size,
    depth,
    splits,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    GUESSES: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row).to(tl.int64)
    num_sampled = tl.load(num_sampled_ptr + row).to(tl.int32)
    steps = tl.arange(0, GUESSES)
    drafts = tl.zeros([GUESSES], tl.int32)
    if (req_idx >= 0) & (num_sampled > 0):
        history_ptr += req_idx * width
        record_ptr = records_ptr + req_idx * RECORD_SIZE
        guesses_ptr += req_idx * GUESSES
        trials_ptr += req_idx * 2 * GUESSES
        length = tl.minimum(tl.load(lengths_ptr + req_idx), width)
        num_rejected = tl.load(num_rejected_ptr + row).to(tl.int32)
        count_drafts(record_ptr, counts_ptr + req_idx * 4, num_sampled, num_rejected)

        # A round of depth k ends at a wrong draft, or at position k, the target's own token.
        position = tl.load(record_ptr + NEXT_POSITION) - 1
        came = tl.load(history_ptr + tl.minimum(length - num_sampled + steps, length - 1))
        right = (came == tl.load(guesses_ptr + steps)) & (steps < num_sampled)
        num_right = tl.min(tl.where(right, GUESSES, steps), axis=0)
        new_token = (steps + k + 1 - position) % (k + 1)  # the one that fell on each position
        tried = (position >= 0) & (steps < k) & (new_token < num_sampled)
        accepted = tried & (new_token < num_right)
        tl.store(trials_ptr + steps, tl.load(trials_ptr + steps) + tried.to(tl.int32))
        trials_ptr += GUESSES
        tl.store(trials_ptr + steps, tl.load(trials_ptr + steps) + accepted.to(tl.int32))
        goes_on = (position >= 0) & (num_right >= num_sampled)
        position = tl.where(goes_on, (position + num_sampled) % (k + 1), 0)

        parts = tl.arange(0, SPLITS)
        keys_ptr += row * splits * 2 * STEPS
        best = tl.max(tl.load(keys_ptr + parts * 2 * STEPS, mask=parts < splits, other=0), axis=0)
        # A span that reaches the end of the history repeats. With no span, the last token does:
        # off the fast path, vLLM would look up the embedding of a missing draft.
        source = tl.where(best > 0, best % POSITIONS, length - 1)
        drafts = tl.load(history_ptr + source + steps % (length - source))
        drafts = tl.where((drafts >= 0) & (drafts < vocab_size), drafts, 0)
        tl.store(guesses_ptr + steps, drafts)
        tl.store(record_ptr + NEXT_POSITION, position + 1)
        tl.store(record_ptr + DEPTH, depth)
    tl.store(drafts_ptr + row * k + steps, drafts.to(tl.int64), mask=steps < k)


class Copier:
    def __init__(self, chooser: Chooser, k: int) -> None:
        self._records, self._counts = chooser.records, chooser.counts
        max_num_reqs, size = len(self._records), triton.next_power_of_2(k + 1)
        # The span's next k + 1 tokens, however many of them the next step verifies.
        self.guesses = self._records.new_zeros(max_num_reqs, size)
        self._trials = self._records.new_zeros(max_num_reqs, 2, size)
        self._k = k

    def take_trials(self) -> torch.Tensor:
        """[tried or accepted, k] by draft position, since the last call."""
        totals = self._trials.sum(0)
        self._trials.zero_()
        return totals[:, : self._k].contiguous()

    def __call__(self, step: Drafted, history: History, keys: torch.Tensor, splits: int) -> None:
        _copy_kernel[(len(step.drafts),)](
            step.idx_mapping,
            step.num_sampled,
            step.num_rejected,
            step.drafts,
            history.tokens,
            history.lengths,
            keys,
            self._records,
            self._counts,
            self.guesses,
            self._trials,
            self._k,
            history.tokens.shape[1],
            history.vocab_size,
            step.depth,
            splits,
            STEPS=keys.shape[2],
            SPLITS=MAX_SPLITS,
            GUESSES=self.guesses.shape[1],
            num_warps=1,
        )
