"""An engine's parts for draft trees."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from vllm.model_executor.layers.attention import Attention

from vllm_accel.backends.base import DeviceBackend, TreeMask
from vllm_accel.backends.block_tables import LayerTables
from vllm_accel.drafters.successors.table import SuccessorTable
from vllm_accel.drafters.tree.attention import attending_by
from vllm_accel.drafters.tree.drafter import TreeDrafter
from vllm_accel.drafters.tree.storage import TreeStorage
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.tree_verify import TreeVerifier


@dataclass(kw_only=True)
class Trees:
    shapes: list[RoundShape]
    storage: TreeStorage
    drafter: TreeDrafter
    verifier: TreeVerifier
    successors: SuccessorTable | None
    target_layers: list[Attention]
    block_tables: LayerTables
    seq_lens: torch.Tensor  # [max_num_reqs] of the target's pass
    backend: DeviceBackend

    def __str__(self) -> str:
        sizes = "/".join(map(str, sorted({shape.drafts.nodes for shape in self.shapes})))
        return f"{sizes} nodes, for up to {max(shape.rows for shape in self.shapes)} requests"

    def ancestors(self, shape: RoundShape) -> torch.Tensor:
        """[rows, verify_len] int64, with bit j set if a token sees its row's token j."""
        return self.storage.batch_ancestors[: shape.num_tokens].view(shape.rows, shape.verify_len)

    def attention(self, shape: RoundShape) -> AbstractContextManager[None]:
        """Inside this, the target's attention layers follow `ancestors`."""
        mask = TreeMask(
            seq_lens=self.seq_lens[: shape.rows],
            ancestors=self.ancestors(shape),
            query_len=shape.verify_len,
            draft_step=0,
            chain_query_len=shape.chain.verify_len,
            extra_keys=shape.drafts.nodes - shape.drafts.depth,
        )
        return attending_by(mask, self.target_layers, self.block_tables, self.backend)
