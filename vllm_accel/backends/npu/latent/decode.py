"""Short queries over the paged latent cache, as a call that a full graph can update."""

from collections.abc import Hashable
from itertools import accumulate
from typing import Any

import torch
import torch_npu
from torch import Tensor

from vllm_accel.backends.npu.fused_attention import CAUSAL
from vllm_accel.backends.npu.latent.cache import LatentCache


class LatentCall:
    """One call, with every argument fixed but the sequence lengths."""

    def __init__(
        self,
        query: Tensor,  # [T, num_heads, LATENT_SIZE]
        rotary_query: Tensor,  # [T, num_heads, ROTARY_SIZE]
        output: Tensor,  # [num_heads, T, LATENT_SIZE]
        cache: LatentCache,
        block_table: Tensor,
        mask: Tensor,
        scale: float,
        query_lens: list[int],
    ) -> None:
        self.batch_shape = (len(query_lens), max(query_lens))
        self.workspace_key: Hashable = ("latent", query.shape)
        num_blocks, block_size, *_ = cache.latents.shape
        self._capacity = block_table.shape[1] * block_size
        latents, rotary_keys = (part.view(num_blocks, 1, block_size, -1) for part in cache)
        self._args = (query, latents, latents)  # a latent is both key and value
        # The second output is the log-sum-exp, which stays unwritten.
        self._out = [output, query.new_empty(1, dtype=torch.float32)]
        self._options: dict[str, Any] = {
            "query_rope": rotary_query,
            "key_rope": rotary_keys,
            "block_table": block_table[: len(query_lens)],
            "block_size": block_size,
            "num_query_heads": query.shape[1],
            "num_key_value_heads": 1,
            "softmax_scale": scale,
            "input_layout": "TND_NTD",
            "actual_seq_qlen": [*accumulate(query_lens)],
            "atten_mask": mask,
            "sparse_mode": CAUSAL,
        }

    def run(self, seq_lens: list[int], workspace: Tensor | None = None) -> None:
        torch_npu.npu_fused_infer_attention_score_v2.out(
            *self._args,
            **self._options,
            actual_seq_kvlen=seq_lens,
            workspace=workspace,
            out=self._out,
        )

    def new_workspace(self) -> Tensor:
        longest = [self._capacity] * self.batch_shape[0]
        workspace: Tensor = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(
            *self._args, **self._options, actual_seq_kvlen=longest
        )
        return workspace

    def release_activations(self) -> None:
        """Keep only the addresses of what a graph's pool may own."""
        weak = torch_npu._C._weak_ref_tensor
        for name in ("block_table", "query_rope"):
            self._options[name] = weak(self._options[name])
        self._args = (weak(self._args[0]), *self._args[1:])
        self._out[0] = weak(self._out[0])
