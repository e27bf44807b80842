"""Earlier requests' replies, for `"lookup_scope": "server"`: a ring of tokens with a hash index.

Each token has an owner, which stands for its request's `cache_salt`. A request matches and copies
only the tokens of its own owner. Owner 0 neither reads nor writes.
"""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.lookup.branches import Branches
from vllm_accel.drafters.lookup.choice import (
    FROM_HEAD,
    HEAD_STREAK,
    HEAD_TOKEN,
    RECORD_SIZE,
    RISE,
    RUN_POINTS,
    THRESHOLD_DELTA,
    THRESHOLD_OFFSET,
    UNUSED_TOKEN,
    Chooser,
    pick,
    threshold_of,
)
from vllm_accel.drafters.lookup.inputs import Drafted, History
from vllm_accel.drafters.lookup.search import MAX_NEAR, MAX_SPLITS, POSITIONS, WINDOW

CAPACITY = 1 << 20  # tokens. With their owners and the index, they take 24 MiB
MAX_SALTS = 4096  # beyond these, the least recently seen loses its replies
# The index knows where the last 2, 4 and 8 tokens last occurred.
_ORDERS, _SLOTS_PER_TOKEN = tl.constexpr(3), tl.constexpr(4)
_BLOCK, _PADDED_WINDOW = tl.constexpr(64), tl.constexpr(16)


@triton.jit
def _slots(tokens_ptr, ends, owner, LENGTH: tl.constexpr, CAPACITY: tl.constexpr):
    """The index's slot for the `LENGTH` tokens before each of `ends`."""
    hashes = ends * 0 + owner
    for back in tl.static_range(1, LENGTH + 1):
        hashes = hashes * 1_000_003 + tl.load(tokens_ptr + tl.maximum(ends - back, 0))
        hashes = hashes ^ (hashes >> 13)
    return (hashes * 1_000_003 >> 7) & (CAPACITY * _SLOTS_PER_TOKEN - 1)


@triton.jit(do_not_specialize=["req_idx", "prompt_len"])
def _keep_kernel(
    ring_ptr,  # [tokens or owners, CAPACITY]
    index_ptr,  # [CAPACITY * _SLOTS_PER_TOKEN + 1] the ring position after those tokens
    end_ptr,  # where the next reply goes
    owners_ptr,  # [max_num_reqs]
    history_ptr,  # [max_num_reqs, width]
    lengths_ptr,  # [max_num_reqs]
    width,
    req_idx,
    prompt_len,
    CAPACITY: tl.constexpr,
):
    owner, end = tl.load(owners_ptr + req_idx), tl.load(end_ptr)
    length = tl.minimum(tl.load(lengths_ptr + req_idx), width)
    start = tl.maximum(prompt_len, length - CAPACITY // 2)
    if (owner > 0) & (length > start):
        history_ptr += req_idx.to(tl.int64) * width
        lanes = tl.arange(0, _BLOCK)
        # One position of owner 0 ends the reply.
        for first in range(start, length + 1, _BLOCK):
            at = first + lanes
            places, inside = (end + at - start) & (CAPACITY - 1), at < length
            tokens = tl.load(history_ptr + at, mask=inside, other=0)
            tl.store(ring_ptr + places, tokens, mask=at <= length)
            tl.store(ring_ptr + CAPACITY + places, tl.where(inside, owner, 0), mask=at <= length)
            for order in tl.static_range(_ORDERS):
                slots = _slots(history_ptr, tl.minimum(at, length), owner, 2 << order, CAPACITY)
                slots = tl.where(inside & (at - start >= 2 << order), slots, -1)
                # Ranks must hold the same index, so of equal slots only the last is written.
                later = (slots[:, None] == slots[None, :]) & (lanes[:, None] < lanes[None, :])
                last = (slots >= 0) & (tl.max(later.to(tl.int32), axis=1) == 0)
                spare = CAPACITY * _SLOTS_PER_TOKEN  # An NPU honours no such mask on a store.
                tl.store(index_ptr + tl.where(last, slots, spare), places)
                tl.debug_barrier()
        tl.store(end_ptr, (end + length - start + 1) & (CAPACITY - 1))


@triton.jit(do_not_specialize=["depth", "splits"])
def _recall_kernel(
    ring_ptr,
    index_ptr,
    owners_ptr,
    idx_mapping_ptr,  # [rows]
    num_sampled_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    history_ptr,
    lengths_ptr,
    keys_ptr,  # [rows, splits, 2, STEPS]
    records_ptr,  # [max_num_reqs, RECORD_SIZE]
    copied_ptr,  # [rows, STEPS]
    guesses_ptr,  # [max_num_reqs, GUESSES], or None if a drafter has drafted
    branch_tokens_ptr,  # [rows, STEPS, STEPS], or None if no tree is being drafted
    branch_scores_ptr,  # [rows, STEPS]
    k,
    width,
    vocab_size,
    depth,
    splits,
    STEPS: tl.constexpr,
    SPLITS: tl.constexpr,
    GUESSES: tl.constexpr,
    CAPACITY: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row).to(tl.int64)
    owner = tl.load(owners_ptr + tl.maximum(req_idx, 0))
    if (req_idx >= 0) & (owner > 0) & (tl.load(num_sampled_ptr + row) > 0):
        history_ptr += req_idx * width
        record_ptr = records_ptr + req_idx * RECORD_SIZE
        length = tl.minimum(tl.load(lengths_ptr + req_idx), width)
        back = tl.arange(0, _PADDED_WINDOW)
        recent = tl.load(history_ptr + tl.maximum(length - 1 - back, 0))

        # The index only suggests. A slot may be shared, and the ring may have moved on.
        best = owner * 0
        for order in tl.static_range(_ORDERS):
            slot = tl.max(_slots(history_ptr, back * 0 + length, owner, 2 << order, CAPACITY), 0)
            place = tl.load(index_ptr + slot)
            places = (place - 1 - back) & (CAPACITY - 1)
            same = (tl.load(ring_ptr + places) == recent) & (back < length)
            same = same & (tl.load(ring_ptr + CAPACITY + places) == owner)
            run = tl.min(tl.where(same & (back < WINDOW), WINDOW, back), axis=0)
            goes_on = tl.load(ring_ptr + CAPACITY + place) == owner
            best = tl.maximum(best, tl.where(goes_on, run * CAPACITY + place, 0))
        run, place = best // CAPACITY, best % CAPACITY

        parts = tl.arange(0, SPLITS)
        keys_ptr += row * splits * 2 * STEPS
        own = tl.max(tl.load(keys_ptr + parts * 2 * STEPS, mask=parts < splits, other=0), axis=0)
        taken = run > own // POSITIONS // (MAX_NEAR + 1)
        if guesses_ptr is None:
            offset = tl.load(record_ptr + THRESHOLD_OFFSET)
            threshold = threshold_of(offset, tl.load(record_ptr + HEAD_STREAK))
            taken = taken & (run * RUN_POINTS >= threshold)
        if taken:
            steps = tl.arange(0, GUESSES)
            following = (place + steps) & (CAPACITY - 1)
            owned = tl.load(ring_ptr + CAPACITY + following) == owner
            tokens = tl.load(ring_ptr + following)
            inside = steps < tl.min(tl.where(owned, GUESSES, steps), axis=0)
            tokens = tl.where(inside & (tokens < vocab_size), tokens, 0)
            if guesses_ptr is None:
                # As for a request's own span, the choice never looked at the drafter's drafts.
                tl.store(drafts_ptr + row * k + steps, tokens.to(tl.int64), mask=steps < depth)
                tl.store(copied_ptr + row * STEPS + steps, steps * 0 + 1, mask=steps < STEPS)
                passed_over = tl.load(record_ptr + HEAD_TOKEN)
                tl.store(record_ptr + UNUSED_TOKEN, passed_over)
                differs = passed_over != pick(tokens, 0)
                tl.store(record_ptr + THRESHOLD_DELTA, tl.where(differs, RISE, 0))
                tl.store(record_ptr + FROM_HEAD, 0)
                if branch_tokens_ptr is not None:
                    first_ptr = branch_tokens_ptr + row * STEPS * STEPS
                    if differs:
                        tl.store(first_ptr + steps, tokens, mask=steps < STEPS)
                        tl.store(branch_scores_ptr + row * STEPS, run * RUN_POINTS)
            else:
                tl.store(drafts_ptr + row * k + steps, tokens.to(tl.int64), mask=steps < k)
                tl.store(guesses_ptr + req_idx * GUESSES + steps, tokens)


class ReplyStore:
    def __init__(self, history: History, capacity: int = CAPACITY) -> None:
        self._history, self._capacity = history, capacity
        self._ring = history.lengths.new_zeros(2, capacity)
        self._index = history.lengths.new_zeros(capacity * _SLOTS_PER_TOKEN.value + 1)
        self._end = history.lengths.new_zeros(1)
        self._owners = torch.zeros_like(history.lengths)
        # By salt, the least recently seen first. No owner's number is ever given out again.
        self._owner_of: dict[bytes, int] = {}
        self._last_owner = 0

    def add_request(self, req_idx: int, salt: bytes | None) -> None:
        """`salt` is a digest of its `cache_salt`. With None, the request shares with no other."""
        owner = 0
        if salt is not None:
            if not (owner := self._owner_of.pop(salt, 0)):
                owner = self._last_owner = self._last_owner + 1
            self._owner_of[salt] = owner
            if len(self._owner_of) > MAX_SALTS:
                del self._owner_of[next(iter(self._owner_of))]
        self._owners[req_idx].fill_(owner if owner < 1 << 31 else 0)

    def keep_reply(self, req_idx: int, prompt_len: int) -> None:
        """Call it when the request has finished, before another takes its index."""
        tokens, lengths, _ = self._history
        _keep_kernel[(1,)](
            self._ring,
            self._index,
            self._end,
            self._owners,
            tokens,
            lengths,
            tokens.shape[1],
            req_idx,
            prompt_len,
            CAPACITY=self._capacity,
        )

    def recall(
        self,
        step: Drafted,
        keys: torch.Tensor,
        splits: int,
        chooser: Chooser,
        guesses: torch.Tensor | None = None,
        branches: Branches | None = None,
    ) -> None:
        """Replace a row's drafts if a reply matches further back than its own text does."""
        (rows, k), (tokens, lengths, vocab_size) = step.drafts.shape, self._history
        branch_tokens, branch_scores = branches or (None, None)
        _recall_kernel[(rows,)](
            self._ring,
            self._index,
            self._owners,
            step.idx_mapping,
            step.num_sampled,
            step.drafts,
            tokens,
            lengths,
            keys,
            chooser.records,
            chooser.copied,
            guesses,
            branch_tokens,
            branch_scores,
            k,
            tokens.shape[1],
            vocab_size,
            step.depth,
            splits,
            STEPS=keys.shape[2],
            SPLITS=MAX_SPLITS,
            GUESSES=triton.next_power_of_2(k + 1),
            CAPACITY=self._capacity,
            num_warps=1,
        )
