"""Each request's drafted tree, between the round that drafts it and the one that verifies it."""

import torch
from vllm.triton_utils import tl

from vllm_accel.config.options import MAX_TREE_NODES

# Node 0 is the root: the last sampled token. Nodes 1 to `draft_depth` are the drafter's greedy
# chain, and the others follow by falling probability. So the first n nodes are also a tree.
NODES = tl.constexpr(MAX_TREE_NODES + 1)
# The rows of a request's table.
TOKEN = tl.constexpr(0)  # -1 for a node that is missing
PARENT = tl.constexpr(1)
DEPTH = tl.constexpr(2)
FROM_DRAFTER = tl.constexpr(3)  # the depth at which lookup takes over on the way to this node
FIELDS = tl.constexpr(4)


class TreeStorage:
    def __init__(self, max_num_reqs: int, max_num_tokens: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        # Zeros make every node a copy of the root, which pad rows can follow safely.
        self.nodes = zeros(max_num_reqs, int(FIELDS), int(NODES), dtype=torch.int32)
        # Bit j is set if node j lies on the path to this node, itself included.
        self.ancestors = zeros(max_num_reqs, int(NODES))

        # [max_num_tokens] For the batch that is being verified.
        self.batch_ancestors = zeros(max_num_tokens).fill_(1)
        self.cache_positions = zeros(max_num_tokens)
        # [rows * (draft_depth + 1)] The batch's token at each place of the accepted paths.
        self.path_tokens = zeros(max_num_tokens)
        # [rows] How many drafts of the request's chain would have been accepted.
        self.chain_accepted = zeros(max_num_reqs, dtype=torch.int32)
