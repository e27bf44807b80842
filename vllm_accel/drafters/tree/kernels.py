"""Grows a pool of draft nodes level by level, and picks the likeliest of them for the tree.

A row's pool is [draft_depth, 2 * HALF]. In each level the first half holds the drafter's nodes,
best first but with the greedy chain's at 0. Place j of the second half belongs to lookup's branch
j. A node's score is the log-probability of its whole path, and its parent is a place one level up.
"""

from collections.abc import Sequence

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from vllm_accel.backends.base import current_backend
from vllm_accel.drafters.tree.storage import (
    DEPTH,
    FIELDS,
    FROM_DRAFTER,
    NODES,
    PARENT,
    TOKEN,
    TreeStorage,
)

_PAD_SLOT = tl.constexpr(PAD_SLOT_ID)
# A span's next token is taken to be right with probability 1 - exp(-points / POINTS_SCALE).
# A span whose first draft was right has about LATER_POINTS more.
POINTS_SCALE, LATER_POINTS = tl.constexpr(24.0), tl.constexpr(12.0)


@triton.jit
def _add_level(
    tokens_ptr,
    parents_ptr,
    scores_ptr,
    candidates_ptr,  # this row's
    chain_ptr,
    level,
    draft_depth,
    frontier,
    SHARED: tl.constexpr,  # whether all parents have one set of candidates
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HALF: tl.constexpr,
):
    """Put the likeliest children of the level above into the pool. Returns tokens and parents."""
    row = tl.program_id(0)
    pool = (row * draft_depth + level) * 2 * HALF
    above, columns = tl.arange(0, PADDED_WIDTH), tl.arange(0, PADDED_COUNT)
    exists = (above < frontier)[:, None] & (columns < COUNT)[None, :]
    cells = above[:, None] * COUNT + columns[None, :]
    if SHARED:  # Huawei's compiler refuses a stride of 0.
        shared = tl.load(candidates_ptr + 2 * columns, mask=columns < COUNT, other=-1e30)
        logits = tl.where(exists, shared[None, :], -1e30)
    else:
        logits = tl.load(candidates_ptr + 2 * cells, mask=exists, other=-1e30)
    logits = tl.where(logits > -1e30, tl.minimum(logits, 1e30), -1e30)  # A pad row may hold NaN.
    # The candidates hold most of the probability, so they are normalised among themselves.
    logits -= tl.max(logits, axis=1)[:, None]
    scores = logits - tl.log(tl.sum(tl.exp(logits), axis=1))[:, None]
    if level > 0:
        scores += tl.load(scores_ptr + pool - 2 * HALF + above)[:, None]
    scores = tl.where(exists, scores, float("-inf"))

    places = tl.arange(0, HALF)
    picked, picked_scores = tl.zeros([HALF], tl.int32), tl.zeros([HALF], tl.float32)
    for place in range(HALF):
        eligible = tl.where((above == 0)[:, None] | (place > 0), scores, float("-inf"))
        best = tl.max(tl.max(eligible, axis=1), axis=0)
        cell = tl.where(exists & (eligible == best), cells, frontier * COUNT - 1)
        cell = tl.min(tl.min(cell, axis=1), axis=0)
        picked = tl.where(places == place, cell, picked)
        picked_scores = tl.where(places == place, best, picked_scores)
        scores = tl.where(cells == cell, float("-inf"), scores)
    parents = picked // COUNT
    if SHARED:
        picked -= parents * COUNT
    tokens = tl.load(candidates_ptr + 2 * picked + 1).to(tl.int32)
    tl.store(tokens_ptr + pool + places, tokens)
    tl.store(parents_ptr + pool + places, parents)
    tl.store(scores_ptr + pool + places, picked_scores)
    first = tl.sum(tl.where(places == 0, tokens, 0), axis=0)
    tl.store(chain_ptr + row * draft_depth + level, first.to(tl.int64))
    return tokens, parents


@triton.jit(do_not_specialize=["level", "draft_depth", "frontier"])
def grow_block_kernel(
    tokens_ptr,  # [rows, draft_depth, 2 * HALF] the pool, as are the next two
    parents_ptr,
    scores_ptr,
    candidates_ptr,  # [rows, draft_depth, COUNT, 2] a logit, and its token
    chain_ptr,  # [rows, draft_depth]
    level,
    draft_depth,
    frontier,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HALF: tl.constexpr,
):
    candidates_ptr += (tl.program_id(0) * draft_depth + level) * COUNT * 2
    _add_level(
        tokens_ptr,
        parents_ptr,
        scores_ptr,
        candidates_ptr,
        chain_ptr,
        level,
        draft_depth,
        frontier,
        True,
        COUNT,
        PADDED_COUNT,
        PADDED_WIDTH,
        HALF,
    )


@triton.jit(do_not_specialize=["level", "draft_depth", "frontier", "width"])
def grow_kernel(
    tokens_ptr,  # [rows, draft_depth, 2 * HALF] the pool, as are the next two
    parents_ptr,
    scores_ptr,
    candidates_ptr,  # [rows, frontier, COUNT, 2] a logit, and its token
    chain_ptr,  # [rows, draft_depth]
    idx_mapping_ptr,  # [rows]
    last_positions_ptr,  # [rows] of the drafter's last verified token
    block_table_ptr,  # [max_num_reqs, blocks]
    block_table_stride,
    input_ids_ptr,  # [rows, width] the next pass's inputs, as are the next four
    positions_ptr,
    slot_mapping_ptr,
    expanded_idx_mapping_ptr,
    parent_tokens_ptr,  # which token of this pass gives each its hidden state
    seq_lens_ptr,  # [rows]
    ancestors_ptr,  # [rows, NODES] over the nodes in the drafter's cache, `width` for each level
    level,  # from 0
    draft_depth,
    frontier,  # the nodes of the level above whose children are candidates
    width,  # the nodes of this level that the next pass takes
    BLOCK_SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HALF: tl.constexpr,
):
    row = tl.program_id(0)
    tokens, parents = _add_level(
        tokens_ptr,
        parents_ptr,
        scores_ptr,
        candidates_ptr + row * frontier * COUNT * 2,
        chain_ptr,
        level,
        draft_depth,
        frontier,
        False,
        COUNT,
        PADDED_COUNT,
        PADDED_WIDTH,
        HALF,
    )
    places = tl.arange(0, HALF)

    if level + 1 < draft_depth:
        req_idx = tl.load(idx_mapping_ptr + row)
        base = tl.where(req_idx >= 0, tl.load(last_positions_ptr + row).to(tl.int32) + 1, 0)
        out, taken = row * width + places, places < width
        keys = level * width + tl.minimum(places, width - 1)
        entries = tl.maximum(req_idx, 0) * block_table_stride + (base + keys) // BLOCK_SIZE
        slots = tl.load(block_table_ptr + entries).to(tl.int64) * BLOCK_SIZE
        slots += (base + keys) % BLOCK_SIZE
        zeros = tl.zeros([HALF], tl.int64)
        tl.store(input_ids_ptr + out, tokens, mask=taken)
        tl.store(positions_ptr + out, zeros + base + level, mask=taken)
        tl.store(slot_mapping_ptr + out, tl.where(req_idx >= 0, slots, _PAD_SLOT), mask=taken)
        tl.store(expanded_idx_mapping_ptr + out, zeros + req_idx, mask=taken)
        tl.store(parent_tokens_ptr + out, zeros + row * frontier + parents, mask=taken)
        tl.store(seq_lens_ptr + row, base + (level + 1) * width)
        ancestors_ptr += row * NODES
        inherited = tl.load(ancestors_ptr + tl.maximum(level - 1, 0) * width + parents)
        ancestors = tl.where(level > 0, inherited, 0) | ((zeros + 1) << keys.to(tl.int64))
        tl.store(ancestors_ptr + level * width + places, ancestors, mask=taken)


@triton.jit(do_not_specialize=["draft_depth"])
def add_branches_kernel(
    tokens_ptr,  # [rows, draft_depth, 2 * HALF] the pool, as are the next two
    parents_ptr,
    scores_ptr,
    branch_tokens_ptr,  # [rows, STEPS, STEPS]
    points_ptr,  # [rows, STEPS]
    draft_depth,
    STEPS: tl.constexpr,
    HALF: tl.constexpr,
):
    row, level = tl.program_id(0), tl.program_id(1)
    pool, branches = row * draft_depth * 2 * HALF, tl.arange(0, STEPS)
    points = tl.load(points_ptr + row * STEPS + branches).to(tl.float32)
    exists = (points > 0) & (branches <= level)
    first = tl.log(1.0 - tl.exp(-tl.maximum(points, 1.0) / POINTS_SCALE))
    later = tl.log(1.0 - tl.exp(-(points + LATER_POINTS) / POINTS_SCALE))
    # The span has matched the chain's drafts before the branch too, which speaks for them.
    above = tl.maximum(tl.minimum(branches, level) - 1, 0)
    start = tl.maximum(tl.load(scores_ptr + pool + above * 2 * HALF), branches * first)
    scores = tl.where(branches > 0, start, 0.0) + first + (level - branches) * later
    out = pool + level * 2 * HALF + HALF + branches
    tl.store(
        tokens_ptr + out, tl.load(branch_tokens_ptr + (row * STEPS + branches) * STEPS + level)
    )
    tl.store(parents_ptr + out, tl.where(branches == level, 0, HALF + branches))
    tl.store(scores_ptr + out, tl.where(exists, scores, float("-inf")))


@triton.jit
def _order_keys(scores, ids, HALF: tl.constexpr):
    """The chain comes first. No node outranks its parent, since of equals the lower id leads."""
    return tl.where(ids % (2 * HALF) == 0, 1.0, scores)


@triton.jit(do_not_specialize=["draft_depth"])
def select_kernel(
    nodes_ptr,  # [max_num_reqs, FIELDS, NODES]
    ancestors_ptr,  # [max_num_reqs, NODES]
    idx_mapping_ptr,  # [rows]
    tokens_ptr,  # [rows, draft_depth, 2 * HALF] the pool, as are the next two
    parents_ptr,
    scores_ptr,
    draft_depth,
    HALF: tl.constexpr,
    POOL: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row)
    if req_idx >= 0:
        size = draft_depth * 2 * HALF
        ids, nodes = tl.arange(0, POOL), tl.arange(0, NODES)
        scores_ptr += row * size
        keys = _order_keys(tl.load(scores_ptr + ids, mask=ids < size, other=0.0), ids, HALF)
        keys = tl.where(ids < size, keys, float("-inf"))
        # Node n of the tree is the pool's n-th best. The root and missing nodes keep id -1.
        chosen = tl.zeros([NODES], tl.int32) - 1
        for start in range(0, size, HALF):
            some = start + tl.arange(0, HALF)
            own = _order_keys(tl.load(scores_ptr + some), some, HALF)
            tied = (keys[None, :] == own[:, None]) & (ids[None, :] < some[:, None])
            ranks = 1 + tl.sum(((keys[None, :] > own[:, None]) | tied).to(tl.int32), axis=1)
            ranks = tl.where(own > -1e29, ranks, NODES)
            chosen += tl.sum(tl.where(ranks[None, :] == nodes[:, None], some[None, :] + 1, 0), 1)

        found, at = chosen >= 0, row * size + tl.maximum(chosen, 0)
        level, place = tl.maximum(chosen, 0) // (2 * HALF), tl.maximum(chosen, 0) % (2 * HALF)
        above = tl.where(level > 0, (level - 1) * 2 * HALF + tl.load(parents_ptr + at), -2)
        parents = tl.sum(tl.where(chosen[None, :] == above[:, None], nodes[None, :], 0), axis=1)
        table_ptr = nodes_ptr + req_idx * FIELDS * NODES + nodes
        tl.store(table_ptr + TOKEN * NODES, tl.where(found, tl.load(tokens_ptr + at), -1))
        tl.store(table_ptr + PARENT * NODES, parents)
        tl.store(table_ptr + DEPTH * NODES, tl.where(nodes > 0, level + 1, 0))
        from_drafter = tl.where(place >= HALF, place - HALF, draft_depth)
        tl.store(table_ptr + FROM_DRAFTER * NODES, from_drafter)

        one, node = tl.zeros([NODES], tl.int64) + 1, nodes
        ancestors = one
        for _ in range(draft_depth):
            ancestors |= one << node.to(tl.int64)
            node = tl.sum(tl.where(node[:, None] == nodes[None, :], parents[None, :], 0), axis=1)
        tl.store(ancestors_ptr + req_idx * NODES + nodes, ancestors)


@triton.jit(do_not_specialize=["draft_depth"])
def select_in_turn_kernel(
    nodes_ptr,
    ancestors_ptr,
    idx_mapping_ptr,
    tokens_ptr,
    parents_ptr,
    scores_ptr,
    draft_depth,
    HALF: tl.constexpr,
    POOL: tl.constexpr,
    NUM_DRAFTS: tl.constexpr,  # later nodes are left missing
):
    """What `select_kernel` does, one node at a time. Its matrices overflow a small buffer."""
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row)
    if req_idx >= 0:
        size = draft_depth * 2 * HALF
        ids, pool = tl.arange(0, POOL), row * size
        keys = _order_keys(tl.load(scores_ptr + pool + ids, mask=ids < size, other=0.0), ids, HALF)
        keys = tl.where((ids < size) & (keys > -1e29), keys, float("-inf"))
        nodes = tl.arange(0, NODES)
        chosen, parents = tl.zeros([NODES], tl.int32) - 1, tl.zeros([NODES], tl.int32)
        ancestors = (tl.zeros([NODES], tl.int64) + 1) << nodes.to(tl.int64) | 1
        for node in range(1, NUM_DRAFTS + 1):
            best = tl.max(keys, axis=0)
            next_id = tl.where(best > -1e29, tl.min(tl.where(keys == best, ids, POOL), axis=0), -1)
            above = (tl.maximum(next_id, 0) // (2 * HALF) - 1) * 2 * HALF  # negative for the root
            above += tl.where(above < 0, 0, tl.load(parents_ptr + pool + tl.maximum(next_id, 0)))
            parent = tl.sum(tl.where(chosen == above, nodes, 0), axis=0)
            inherited = tl.sum(tl.where(nodes == parent, ancestors, 0), axis=0)
            keys = tl.where(ids == next_id, float("-inf"), keys)
            chosen = tl.where(nodes == node, next_id, chosen)
            parents = tl.where(nodes == node, parent, parents)
            ancestors = tl.where(nodes == node, ancestors | inherited, ancestors)

        at, table_ptr = tl.maximum(chosen, 0), nodes_ptr + req_idx * FIELDS * NODES + nodes
        tokens = tl.where(chosen >= 0, tl.load(tokens_ptr + pool + at), -1)
        level, place = at // (2 * HALF), at % (2 * HALF)
        tl.store(table_ptr + TOKEN * NODES, tokens)
        tl.store(table_ptr + PARENT * NODES, parents)
        tl.store(table_ptr + DEPTH * NODES, tl.where(nodes > 0, level + 1, 0))
        from_drafter = tl.where(place >= HALF, place - HALF, draft_depth)
        tl.store(table_ptr + FROM_DRAFTER * NODES, from_drafter)
        tl.store(ancestors_ptr + req_idx * NODES + nodes, ancestors)


def select_trees(
    storage: TreeStorage,
    idx_mapping: torch.Tensor,
    pool: Sequence[torch.Tensor],
    depth: int,
    num_drafts: int,
) -> None:
    """Store at least the best `num_drafts` nodes of each row's pool as its request's tree."""
    width = pool[0].shape[2]
    tensors = (storage.nodes, storage.ancestors, idx_mapping, *pool)
    sizes = (depth, width // 2, triton.next_power_of_2(depth * width))
    if current_backend().capabilities.small_kernel_buffer:
        select_in_turn_kernel[(len(idx_mapping),)](*tensors, *sizes, num_drafts)
    else:
        select_kernel[(len(idx_mapping),)](*tensors, *sizes)
