"""Each request's own successors, from the target's logits after every node of its trees.

Rejected nodes count too, so one round teaches dozens of tokens, in the request's own context.
"""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.backends.base import current_backend
from vllm_accel.drafters.lookup.inputs import History
from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS
from vllm_accel.drafters.tree.storage import NODES

# A token's slot is its id modulo this, and it displaces any other token there.
SLOTS = tl.constexpr(1024)
# An entry's probabilities add up to this, since the token's next context will be another.
_TRUST = tl.constexpr(0.7)
# The share of an entry that outlasts an update.
_KEPT = tl.constexpr(0.4)


@triton.jit
def _best_tokens(logits_ptr, vocab_size, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """[COUNT] each: tokens and their softmax. Of ids that differ by whole blocks, one is seen."""
    lanes, places = tl.arange(0, BLOCK), tl.arange(0, COUNT)
    bests, ids = tl.full([BLOCK], -1e30, tl.float32), tl.minimum(lanes, vocab_size - 1)
    for start in range(0, vocab_size, BLOCK):
        logits = tl.load(logits_ptr + start + lanes, mask=start + lanes < vocab_size, other=-1e30)
        better = (logits.to(tl.float32) > bests) & (start + lanes < vocab_size)
        bests = tl.where(better, tl.minimum(logits.to(tl.float32), 1e30), bests)
        ids = tl.where(better, start + lanes, ids)
    tokens, values = tl.zeros([COUNT], tl.int32), tl.zeros([COUNT], tl.float32)
    for place in range(COUNT):
        best = tl.max(bests, axis=0)
        token = tl.min(tl.where(bests == best, ids, vocab_size - 1), axis=0)
        tokens = tl.where(places == place, token, tokens)
        values = tl.where(places == place, best, values)
        bests = tl.where(ids == token, -1e30, bests)
    weights = tl.exp(values - tl.max(values, axis=0))
    return tokens, weights / tl.sum(weights, axis=0)


@triton.jit
def _count(flags):
    return tl.sum(tl.where(flags, 1, 0), axis=1)


@triton.jit
def _by_rank(values, ranks):
    """Place n gets the value of rank n, or 0."""
    places = tl.arange(0, values.shape[0])
    return tl.sum(tl.where(ranks[None, :] == places[:, None], values[None, :], 0), axis=1)


@triton.jit(
    do_not_specialize=["query_len"], do_not_specialize_on_alignment=["nodes_ptr", "idx_mapping_ptr"]
)
def _learn_kernel(
    keys_ptr,  # [max_num_reqs, SLOTS]
    tokens_ptr,  # [max_num_reqs, SLOTS, COUNT]
    probs_ptr,  # [max_num_reqs, SLOTS, COUNT]
    logits_ptr,  # [rows * query_len, vocab_size]
    logits_stride,
    nodes_ptr,  # [rows * query_len] tokens, -1 for a missing node
    idx_mapping_ptr,  # [rows]
    query_len,
    vocab_size,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, node, nodes = tl.program_id(0), tl.program_id(1), tl.arange(0, NODES)
    req_idx = tl.load(idx_mapping_ptr + row).to(tl.int32)
    key = tl.load(nodes_ptr + row * query_len + node).to(tl.int32)
    keys = tl.load(nodes_ptr + row * query_len + nodes, mask=nodes < query_len, other=-1)
    keys = keys.to(tl.int32)
    # Of the nodes that share a slot, the first writes it: the root, or else the likeliest.
    first = tl.min(tl.where((keys >= 0) & (keys % SLOTS == key % SLOTS), nodes, NODES), axis=0)
    if (req_idx >= 0) & (key >= 0) & (first == node):
        slot, places = req_idx * SLOTS + key % SLOTS, tl.arange(0, COUNT)
        kept = tl.where(tl.load(keys_ptr + slot) == key, _KEPT, 0.0)
        old_tokens = tl.load(tokens_ptr + slot * COUNT + places)
        old = kept * tl.load(probs_ptr + slot * COUNT + places)
        logits_ptr += (row * query_len + node).to(tl.int64) * logits_stride
        new_tokens, new = _best_tokens(logits_ptr, vocab_size, COUNT, BLOCK)
        same = new_tokens[:, None] == old_tokens[None, :]
        new = new * (1.0 - kept) * _TRUST + tl.sum(tl.where(same, old[None, :], 0.0), axis=1)
        old = tl.where(_count(old_tokens[:, None] == new_tokens[None, :]) > 0, 0.0, old)
        # Of equal probabilities a new one leads, and then the earlier one.
        earlier = places[None, :] < places[:, None]
        new_ranks = _count(old[None, :] > new[:, None]) + _count(
            (new[None, :] > new[:, None]) | ((new[None, :] == new[:, None]) & earlier)
        )
        old_ranks = _count(new[None, :] >= old[:, None]) + _count(
            (old[None, :] > old[:, None]) | ((old[None, :] == old[:, None]) & earlier)
        )
        tokens = _by_rank(new_tokens, new_ranks) + _by_rank(old_tokens, old_ranks)
        probs = _by_rank(new, new_ranks) + _by_rank(old, old_ranks)
        tl.store(keys_ptr + slot, key)
        tl.store(tokens_ptr + slot * COUNT + places, tokens)
        tl.store(probs_ptr + slot * COUNT + places, probs)


class OwnSuccessors:
    """In a request's trees, an entry here takes the place of the shared table's."""

    def __init__(self, history: History) -> None:
        self._vocab_size, size = history.vocab_size, (len(history.lengths), int(SLOTS))
        self.keys = history.lengths.new_full(size, -1, dtype=torch.int32)
        self.tokens = self.keys.new_zeros(*size, NUM_SUCCESSORS)
        self.probs = torch.zeros_like(self.tokens, dtype=torch.float32)

    def add_request(self, req_idx: int) -> None:
        self.keys[req_idx].fill_(-1)

    def learn(self, logits: torch.Tensor, nodes: torch.Tensor, idx_mapping: torch.Tensor) -> None:
        """`nodes` has the token before each row of `logits`, for the trees of these requests."""
        query_len = len(nodes) // len(idx_mapping)
        _learn_kernel[len(idx_mapping), query_len](
            self.keys,
            self.tokens,
            self.probs,
            logits,
            logits.stride(0),
            nodes,
            idx_mapping,
            query_len,
            self._vocab_size,
            COUNT=NUM_SUCCESSORS,
            BLOCK=1024 if current_backend().capabilities.small_kernel_buffer else 8192,
            num_warps=16,
        )
