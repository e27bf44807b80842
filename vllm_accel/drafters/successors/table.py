"""The table on the device, and the chains that it drafts where lookup has no match."""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.lookup.choice import best_spans, pick
from vllm_accel.drafters.lookup.inputs import Drafted, History
from vllm_accel.drafters.lookup.search import MAX_SPLITS
from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS, Entries
from vllm_accel.drafters.successors.own import OwnSuccessors


@triton.jit(do_not_specialize=["splits"])
def _follow_kernel(
    successors_ptr,  # [vocab_size, COUNT]
    roots_ptr,  # [rows]
    points_ptr,  # [rows]
    idx_mapping_ptr,  # [rows]
    num_sampled_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    history_ptr,  # [max_num_reqs, width]
    lengths_ptr,  # [max_num_reqs]
    keys_ptr,  # [rows, splits, 2, STEPS]
    guesses_ptr,  # [max_num_reqs, GUESSES]
    k,
    width,
    vocab_size,
    splits,
    COUNT: tl.constexpr,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    GUESSES: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row).to(tl.int64)
    if (req_idx >= 0) & (tl.load(num_sampled_ptr + row) > 0):
        history_ptr += req_idx * width
        length = tl.minimum(tl.load(lengths_ptr + req_idx), width)
        token = tl.minimum(tl.maximum(tl.load(history_ptr + length - 1), 0), vocab_size - 1)
        found, _sources, _tokens, scores = best_spans(
            keys_ptr + row * splits * 2 * STEPS, history_ptr, splits, STEPS, SPLITS
        )
        points = pick(tl.where(found, scores, 0), 0)
        tl.store(roots_ptr + row, token)
        tl.store(points_ptr + row, points)
        # Even a match of one token is right as often as the table is.
        if points == 0:
            steps = tl.arange(0, GUESSES)
            drafts = tl.zeros([GUESSES], tl.int32)
            for step in range(k + 1):
                token = tl.load(successors_ptr + token * COUNT)
                drafts = tl.where(steps == step, token, drafts)
            tl.store(guesses_ptr + req_idx * GUESSES + steps, drafts)
            tl.store(drafts_ptr + row * k + steps, drafts.to(tl.int64), mask=steps < k)


class SuccessorTable:
    """Until `fill` is called, it changes no draft."""

    def __init__(self, history: History) -> None:
        self._history = history
        empty, device = Entries.empty(history.vocab_size), history.lengths.device
        self.tokens = torch.from_numpy(empty.tokens).to(device)
        self.probs = torch.from_numpy(empty.probs).to(device)
        self.own = OwnSuccessors(history)
        # By row, for growing a tree: the last sampled token, and the points of lookup's match.
        self.roots = torch.zeros_like(history.lengths)
        self.match_points = torch.zeros_like(history.lengths)

    def fill(self, entries: Entries) -> None:
        """In place, because graphs read these tensors."""
        self.tokens.copy_(torch.from_numpy(entries.tokens))
        self.probs.copy_(torch.from_numpy(entries.probs))

    def follow(self, step: Drafted, keys: torch.Tensor, splits: int, guesses: torch.Tensor) -> None:
        """Replace the drafts and `guesses` of each row for which the search found nothing."""
        (rows, k), history = step.drafts.shape, self._history
        _follow_kernel[(rows,)](
            self.tokens,
            self.roots,
            self.match_points,
            step.idx_mapping,
            step.num_sampled,
            step.drafts,
            history.tokens,
            history.lengths,
            keys,
            guesses,
            k,
            history.tokens.shape[1],
            history.vocab_size,
            splits,
            COUNT=NUM_SUCCESSORS,
            STEPS=keys.shape[2],
            SPLITS=MAX_SPLITS,
            GUESSES=guesses.shape[1],
            num_warps=1,
        )
