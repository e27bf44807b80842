"""Grows a tree around a finished chain, from the table. `tree/kernels.py` has the pool's layout."""

import torch
from vllm.triton_utils import tl, triton

from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS
from vllm_accel.drafters.successors.own import SLOTS
from vllm_accel.drafters.successors.table import SuccessorTable
from vllm_accel.drafters.tree.kernels import LATER_POINTS, POINTS_SCALE
from vllm_accel.drafters.tree.pool import NodePool

# The least probability of a chain's draft, for one that neither source vouches for.
_LEAST_PROB = tl.constexpr(0.01)


@triton.jit(do_not_specialize=["level", "draft_depth"])
def _grow_successors_kernel(
    tokens_ptr,  # [rows, draft_depth, 2 * HALF] the pool, as are the next two
    parents_ptr,
    scores_ptr,
    chain_ptr,  # [rows, draft_depth]
    successors_ptr,  # [vocab_size, COUNT]
    probs_ptr,  # [vocab_size, COUNT]
    own_keys_ptr,  # [max_num_reqs, SLOTS]
    own_successors_ptr,  # [max_num_reqs, SLOTS, COUNT]
    own_probs_ptr,  # [max_num_reqs, SLOTS, COUNT]
    idx_mapping_ptr,  # [rows]
    roots_ptr,  # [rows]
    points_ptr,  # [rows]
    level,
    draft_depth,
    COUNT: tl.constexpr,
    PARENTS: tl.constexpr,
    HALF: tl.constexpr,
):
    row = tl.program_id(0)
    pool = (row * draft_depth + level) * 2 * HALF
    above, columns = tl.arange(0, PARENTS), tl.arange(0, COUNT)
    on_chain = above == 0
    before = tl.zeros([PARENTS], tl.int32) + tl.load(roots_ptr + row)
    inherited = tl.where(on_chain, 0.0, float("-inf"))
    if level > 0:
        before = tl.load(tokens_ptr + pool - 2 * HALF + above)
        inherited = tl.load(scores_ptr + pool - 2 * HALF + above)
    entries = before[:, None] * COUNT + columns[None, :]
    tokens, probs = tl.load(successors_ptr + entries), tl.load(probs_ptr + entries)
    slots = tl.maximum(tl.load(idx_mapping_ptr + row).to(tl.int32), 0) * SLOTS + before % SLOTS
    is_own = tl.load(own_keys_ptr + slots)[:, None] == before[:, None]
    entries = slots[:, None] * COUNT + columns[None, :]
    tokens = tl.where(is_own, tl.load(own_successors_ptr + entries), tokens)
    probs = tl.where(is_own, tl.load(own_probs_ptr + entries), probs)

    # Along the chain, the table shares what probability lookup's match leaves.
    points = tl.load(points_ptr + row).to(tl.float32)
    points += tl.where((points > 0) & (level > 0), LATER_POINTS, 0.0)
    left = tl.exp(tl.where(on_chain, -points / POINTS_SCALE, 0.0))
    probs *= left[:, None]
    chain_token = tl.load(chain_ptr + row * draft_depth + level).to(tl.int32)
    is_chain = on_chain[:, None] & (tokens == chain_token)
    chain_probs = 1.0 - left + tl.sum(tl.where(is_chain, probs, 0.0), axis=1)
    chain_scores = inherited + tl.log(tl.minimum(tl.maximum(chain_probs, _LEAST_PROB), 1.0))
    scores = inherited[:, None] + tl.log(tl.maximum(tl.where(is_chain, 0.0, probs), 1e-30))
    scores = tl.where(tl.where(is_chain, 0.0, probs) > 0, scores, float("-inf"))

    places, cells = tl.arange(0, HALF), above[:, None] * COUNT + columns[None, :]
    picked_tokens, parents = tl.zeros([HALF], tl.int32) + chain_token, tl.zeros([HALF], tl.int32)
    picked_scores = tl.zeros([HALF], tl.float32) + tl.sum(tl.where(on_chain, chain_scores, 0.0), 0)
    for place in range(1, HALF):
        best = tl.max(tl.max(scores, axis=1), axis=0)
        cell = tl.min(tl.min(tl.where(scores == best, cells, PARENTS * COUNT - 1), axis=1), axis=0)
        token = tl.sum(tl.sum(tl.where(cells == cell, tokens, 0), axis=1), axis=0)
        picked_tokens = tl.where(places == place, token, picked_tokens)
        parents = tl.where(places == place, cell // COUNT, parents)
        picked_scores = tl.where(places == place, best, picked_scores)
        scores = tl.where(cells == cell, float("-inf"), scores)
    tl.store(tokens_ptr + pool + places, picked_tokens)
    tl.store(parents_ptr + pool + places, parents)
    tl.store(scores_ptr + pool + places, picked_scores)


def grow_around(
    chains: torch.Tensor, idx_mapping: torch.Tensor, table: SuccessorTable, pool: NodePool
) -> None:
    """Fill the drafter's half of the pool. Call it after `table.follow`, for the same rows."""
    for level in range(pool.depth):
        _grow_successors_kernel[(len(chains),)](
            pool.tokens,
            pool.parents,
            pool.scores,
            chains,
            table.tokens,
            table.probs,
            table.own.keys,
            table.own.tokens,
            table.own.probs,
            idx_mapping,
            table.roots,
            table.match_points,
            level,
            pool.depth,
            COUNT=NUM_SUCCESSORS,
            PARENTS=pool.max_parents,
            HALF=pool.half,
            num_warps=1,
        )
