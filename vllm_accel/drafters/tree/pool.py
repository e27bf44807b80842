"""The nodes among which each row's tree is chosen. `kernels.py` has their layout."""

import torch
from vllm.triton_utils import triton

from vllm_accel.drafters.lookup.branches import Branches
from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.storage import TreeStorage

# The most nodes that the drafter adds to one level, and the most of those that get children.
_MAX_LEVEL_NODES, _MAX_PARENTS = 16, 8


class NodePool:
    def __init__(self, storage: TreeStorage, rows: int, depth: int, max_nodes: int) -> None:
        self._storage, self._max_nodes = storage, max_nodes
        self.rows, self.depth = rows, depth
        steps = triton.next_power_of_2(depth)
        self.half = max(min(triton.next_power_of_2(max_nodes), _MAX_LEVEL_NODES), steps)
        self.max_parents = min(_MAX_PARENTS, self.half)
        zeros, size = storage.nodes.new_zeros, (rows, depth, 2 * self.half)
        self.tokens, self.parents = zeros(size), zeros(size)
        self.scores = storage.nodes.new_full(size, -torch.inf, dtype=torch.float32)
        self.branches = Branches(zeros(rows, steps, steps), zeros(rows, steps))

    def add_branches(self, rows: int) -> None:
        """Make nodes of what lookup has put in `branches`."""
        kernels.add_branches_kernel[rows, self.depth](
            self.tokens,
            self.parents,
            self.scores,
            self.branches.tokens,
            self.branches.scores,
            self.depth,
            STEPS=self.branches.scores.shape[1],
            HALF=self.half,
            num_warps=1,
        )

    def select(self, idx_mapping: torch.Tensor) -> None:
        """Store each row's likeliest nodes as its request's tree."""
        nodes = (self.tokens, self.parents, self.scores)
        kernels.select_trees(self._storage, idx_mapping, nodes, self.depth, self._max_nodes)
