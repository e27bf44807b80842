"""For each of the drafter's drafts, the earlier span that best matches the tokens before it.

Draft j is preceded by the request's history and the drafter's drafts 0 to j - 1. A candidate is a
position of the history, ranked by how the tokens before it compare with those. It never depends
on draft j itself, which sampled drafts need: see `proposals.py`.
"""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.lookup.inputs import Drafted, History

WINDOW = tl.constexpr(12)  # tokens of the history that are compared
MAX_NEAR = tl.constexpr(4)  # matches that count beyond the unbroken run
# A key is a rank above a position, so that one maximum finds both. 0 means no match.
POSITIONS = tl.constexpr(1 << 24)
MAX_SPLITS = 32
_BLOCK = 1024
# A graph's grid cannot follow the lengths, so a wide batch gets fewer programs a row.
_MAX_PROGRAMS = 2048


@triton.jit(do_not_specialize=["depth"])
def _search_kernel(
    idx_mapping_ptr,  # [rows]
    num_sampled_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    history_ptr,  # [max_num_reqs, width]
    lengths_ptr,  # [max_num_reqs]
    keys_ptr,  # [rows, splits, 2, STEPS]
    k,
    width,
    vocab_size,
    depth,
    STEPS: tl.constexpr,
    BLOCK: tl.constexpr,
    RIVALS: tl.constexpr,
):
    row, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    req_idx = tl.load(idx_mapping_ptr + row).to(tl.int64)
    if (req_idx >= 0) & (tl.load(num_sampled_ptr + row) > 0):
        history_ptr += req_idx * width
        length = tl.minimum(tl.load(lengths_ptr + req_idx), width)
        steps = tl.arange(0, STEPS)
        best = tl.zeros([STEPS], tl.int32)  # the highest rank, and of those the latest
        oldest = tl.zeros([STEPS], tl.int32)  # the longest run, and of those the earliest
        for first in range(split * BLOCK, length, splits * BLOCK):
            starts = first + tl.arange(0, BLOCK)  # where draft 0 would be copied from
            run = tl.zeros([BLOCK], tl.int32)
            matches = tl.zeros([BLOCK], tl.int32)
            for i in tl.static_range(WINDOW):
                recent = length - WINDOW + i
                wanted = tl.load(history_ptr + tl.maximum(recent, 0))
                at = starts + (i - WINDOW)
                tokens = tl.load(history_ptr + at, mask=(at >= 0) & (at < length), other=-1)
                same = ((tokens == wanted) & (tokens >= 0) & (recent >= 0)).to(tl.int32)
                run = (run + 1) * same
                matches += same

            for step in range(depth):
                at = starts + step
                tokens = tl.load(history_ptr + at, mask=at < length, other=-1)
                # A multimodal prompt may hold ids that the model has no embedding for.
                found = (run > 0) & (tokens >= 0) & (tokens < vocab_size)
                same = (tokens == tl.load(drafts_ptr + row * k + step).to(tl.int32)).to(tl.int32)
                if RIVALS:
                    found &= same == 0
                counted = tl.minimum(run, WINDOW)
                rank = counted * (MAX_NEAR + 1) + tl.minimum(matches - run, MAX_NEAR)
                key = tl.max(tl.where(found, rank * POSITIONS + at, 0), axis=0)
                best = tl.maximum(best, tl.where(steps == step, key, 0))
                key = tl.max(tl.where(found, counted * POSITIONS + (POSITIONS - 1 - at), 0), axis=0)
                oldest = tl.maximum(oldest, tl.where(steps == step, key, 0))

                run = (run + 1) * same
                matches += same
        keys_ptr += (row * splits + split) * 2 * STEPS
        tl.store(keys_ptr + steps, best)
        tl.store(keys_ptr + STEPS + steps, oldest)


def new_keys(max_num_reqs: int, k: int, device: torch.device) -> torch.Tensor:
    """Room for the result of any search: [programs, 2, steps]."""
    programs = max(max_num_reqs, min(max_num_reqs * MAX_SPLITS, _MAX_PROGRAMS))
    return torch.zeros(programs, 2, triton.next_power_of_2(k), dtype=torch.int32, device=device)


def search(step: Drafted, history: History, keys: torch.Tensor, rivals: bool = False) -> int:
    """Search each history in parts, and put their best in `keys`. Returns the parts a row.

    With `rivals`, which is for trees alone, only a span that disagrees with the draft counts.
    """
    (rows, k), width = step.drafts.shape, history.tokens.shape[1]
    splits = min(triton.cdiv(width, _BLOCK), MAX_SPLITS, len(keys) // rows) if step.depth else 0
    if splits:
        _search_kernel[(rows, splits)](
            step.idx_mapping,
            step.num_sampled,
            step.drafts,
            history.tokens,
            history.lengths,
            keys,
            k,
            width,
            history.vocab_size,
            step.depth,
            STEPS=keys.shape[2],
            BLOCK=_BLOCK,
            RIVALS=rivals,
        )
    return splits
