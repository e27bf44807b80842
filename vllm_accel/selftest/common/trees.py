"""The kernels that grow a draft tree, and that find and keep its accepted path."""

import torch
from torch import Tensor

from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.storage import NODES, PARENT, TOKEN, TreeStorage
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.tree_verify import TreeVerifier
from vllm_accel.scheduling.shape import DraftShape
from vllm_accel.selftest.compare import expect_equal, ints, normal, stand_in
from vllm_accel.selftest.registry import check

TREES, NO_TREES = "draft trees", 'set "tree_nodes": 0 in --speculative-config'
_DEPTH, _HALF, _WIDTH = 2, 4, 2
# For each level and each node above it: its children's probabilities, by token.
_CHILDREN = (
    [{10: 0.5, 11: 0.3, 12: 0.15, 13: 0.05}],
    [{20: 0.6, 21: 0.24, 22: 0.12, 23: 0.04}, {30: 0.9, 31: 0.05, 32: 0.03, 33: 0.02}],
)
# The root, the greedy chain, a long span's token after the first draft, and the rest by score.
_TOKENS, _PARENTS = [-1, 10, 20, 99, 11, 30, 12, 21], [0, 0, 1, 1, 0, 4, 0, 1]


def _grown(device: torch.device) -> tuple[TreeStorage, Tensor]:
    """The tree of request 1, and the chains of both requests."""

    def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device)

    storage, long, size = TreeStorage(2, 16, device), torch.int64, (1, _DEPTH, 2 * _HALF)
    pool = zeros(*size), zeros(*size), zeros(*size, dtype=torch.float32) - torch.inf
    chains, request = zeros(2, _DEPTH, dtype=long), ints([1], device, long)
    input_ids, seq_lens, ancestors = zeros(_WIDTH), zeros(1), zeros(1, int(NODES), dtype=long)
    positions, slots, requests, parents = (zeros(_WIDTH, dtype=long) for _ in range(4))
    for level, children in enumerate(_CHILDREN):
        candidates = torch.tensor([[(p, token) for token, p in each.items()] for each in children])
        candidates[..., 0].log_()
        kernels.grow_kernel[(1,)](
            *pool,
            candidates_ptr=candidates.to(device),
            chain_ptr=chains[1:],
            idx_mapping_ptr=request,
            last_positions_ptr=ints([126], device, long),
            block_table_ptr=ints([[1, 2], [5, 3]], device),
            block_table_stride=2,
            input_ids_ptr=input_ids,
            positions_ptr=positions,
            slot_mapping_ptr=slots,
            expanded_idx_mapping_ptr=requests,
            parent_tokens_ptr=parents,
            seq_lens_ptr=seq_lens,
            ancestors_ptr=ancestors,
            level=level,
            draft_depth=_DEPTH,
            frontier=len(children),
            width=_WIDTH,
            BLOCK_SIZE=128,
            COUNT=4,
            PADDED_COUNT=4,
            PADDED_WIDTH=_HALF,
            HALF=_HALF,
            num_warps=1,
        )
    expect_equal(chains[1], [10, 20])
    expect_equal(input_ids, [10, 11])
    expect_equal(positions, [127, 127])
    expect_equal(slots, [5 * 128 + 127, 3 * 128])

    branches = ints([[[0, 0], [0, 99]]], device), ints([[0, 48]], device)
    kernels.add_branches_kernel[1, _DEPTH](*pool, *branches, _DEPTH, 2, _HALF, num_warps=1)
    kernels.select_trees(storage, request, pool, _DEPTH, len(_TOKENS) - 1)
    return storage, chains


@check(TREES, NO_TREES)
def growing(device: torch.device) -> None:
    storage, _ = _grown(device)
    nodes = storage.nodes.cpu()[1, :, : len(_TOKENS)]
    expect_equal(nodes[int(TOKEN)], _TOKENS)
    expect_equal(nodes[int(PARENT)], _PARENTS)
    ancestors = [1 | 1 << parent | 1 << node for node, parent in enumerate(_PARENTS)]
    expect_equal(storage.ancestors[1, : len(_TOKENS)], ancestors)


@check(f"{TREES}, and silently", NO_TREES)
def accepted_path(device: torch.device) -> None:
    """The target draws 11, 30 and 77, so nodes 4 and 5 move to places 1 and 2."""
    storage, chains = _grown(device)
    shape, long = RoundShape(1, DraftShape(_DEPTH, len(_TOKENS) - 1)), torch.int64
    expected, hidden = normal(3, 2, 16, 128), normal(8, 64)  # the cache is [blocks, heads, 16, 128]
    layer, moved = stand_in(kv_cache=expected.to(device)), hidden.to(device)
    verifier = TreeVerifier(storage, [(layer, 0)], chains, None)
    drawn, unused = ints([11, 20, 1, 2, 30, 77, 3, 4], device, long), ints([0] * 8, device, long)
    sampled, counts = verifier.walk(
        drawn, shape, slice(0, 1), ints([1], device, long), unused, unused, None
    )
    expect_equal(sampled, [[11, 30, 77]])
    expect_equal(counts, [3])

    verifier.move_paths(shape, ints([range(28, 36)], device, long), [moved])
    expected[1, :, 13:15] = expected[2, :, 0:2]
    expect_equal(layer.kv_cache, expected)
    expect_equal(moved[:3], hidden[[0, 4, 5]])


def random_tree(nodes: int) -> tuple[Tensor, Tensor]:
    """Which nodes each one sees: as booleans [nodes, nodes], and as the bits of an int64."""
    sees = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        sees[node] |= sees[int(torch.randint(node, ()))]
    return sees, (sees.long() << torch.arange(nodes)).sum(1)


def attend_by_tree(
    query: Tensor,  # [nodes, heads, head_size]
    keys: Tensor,  # [length, kv_heads, head_size], as are the values. The nodes' are the last.
    values: Tensor,
    sees: Tensor,
    window: int | None,
) -> Tensor:
    """The CPU's attention for one request."""
    before = len(keys) - len(sees)
    positions = torch.cat([torch.arange(before), before + sees.sum(1) - 1])
    visible = torch.nn.functional.pad(sees, (before, 0), value=True)
    visible &= positions[before:, None] - positions < (window or len(keys))
    q, k, v = (x.float().transpose(0, 1) for x in (query, keys, values))
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return attended.transpose(0, 1)
