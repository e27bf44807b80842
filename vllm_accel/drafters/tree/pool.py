"""The nodes among which each row's tree is chosen. `kernels.py` has their layout."""

import torch
from vllm.triton_utils import triton

from vllm_accel.drafters.lookup.branches import Branches
from vllm_accel.drafters.tree import kernels
from vllm_accel.drafters.tree.storage import TreeStorage
from vllm_accel.round.shape import RoundShape

# The most nodes that the drafter adds to one level, and the most of those that get children.
_MAX_LEVEL_NODES, _MAX_PARENTS = 16, 8


class NodePool:
    def __init__(self, storage: TreeStorage, shapes: list[RoundShape]) -> None:
        self._storage, self._depth = storage, shapes[0].draft_depth
        self._most_drafts = max(shape.num_drafts for shape in shapes)
        self.rows, steps = max(shape.rows for shape in shapes), triton.next_power_of_2(self._depth)
        self.half = max(min(triton.next_power_of_2(self._most_drafts), _MAX_LEVEL_NODES), steps)
        self.max_parents = min(_MAX_PARENTS, self.half)
        zeros, size = storage.nodes.new_zeros, (self.rows, self._depth, 2 * self.half)
        # Tokens, parents and scores.
        self.tensors = (zeros(size), zeros(size), zeros(size, dtype=torch.float32) - torch.inf)
        self.branches = Branches(zeros(self.rows, steps, steps), zeros(self.rows, steps))

    def select(self, idx_mapping: torch.Tensor, with_branches: bool) -> None:
        """Store each row's likeliest nodes as its request's tree."""
        if with_branches:
            sizes = (self._depth, self.branches.scores.shape[1], self.half)
            kernels.add_branches_kernel[len(idx_mapping), self._depth](
                *self.tensors, *self.branches, *sizes, num_warps=1
            )
        kernels.select_trees(
            self._storage, idx_mapping, self.tensors, self._depth, self._most_drafts
        )
