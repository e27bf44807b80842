"""Tree attention as `npu_fused_infer_attention_score` in layout BSND, with a mask over all keys.

The operator's own tree mode serves latent attention only, and TND takes no such mask.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any, cast

import torch
import torch_npu
from vllm.model_executor.layers.attention import Attention

from vllm_accel.backends.base import TreeMask
from vllm_accel.backends.npu.attention import NpuAttentionImpl
from vllm_accel.backends.npu.fused_attention import PagedCache
from vllm_accel.backends.npu.graph_parameters import run_or_capture

_FULL_MASK = 1  # a value of `sparse_mode`


@cache
def _bits(device: torch.device) -> torch.Tensor:
    """Each bit of an int64. Shifts would leave the AI core. A warm-up pass makes this first."""
    ones = torch.ones(64, dtype=torch.int64, device="cpu")
    return (ones << torch.arange(64, device="cpu")).to(device)


def hidden_keys(mask: TreeMask, num_keys: int, window: int | None) -> torch.Tensor:
    """[rows, 1, query_len, num_keys]: true where a query must not see a key."""
    tree_len, device = mask.ancestors.shape[1], mask.ancestors.device
    sees = ((mask.ancestors[:, :, None] & _bits(device)[:tree_len]) != 0).to(torch.int32)
    # [rows, num_keys] Each key's place among the nodes, negative for the keys before them.
    offsets = torch.arange(num_keys, dtype=torch.int32, device=device) + tree_len
    offsets = offsets - mask.seq_lens[:, None]
    nodes = offsets.clamp(0, tree_len - 1).long()
    on_path = sees[:, -mask.query_len :].gather(2, nodes[:, None].expand(-1, mask.query_len, -1))
    hidden = (offsets >= tree_len)[:, None] | ((offsets >= 0)[:, None] & (on_path == 0))
    if window is not None:
        depths = sees.sum(2, dtype=torch.int32) - 1
        positions = torch.where(offsets < 0, offsets, depths.gather(1, nodes))
        hidden |= depths[:, -mask.query_len :, None] - positions[:, None] >= window
    return hidden[:, None]


class _TreeCall:
    """Implements `UpdatableCall`. It is given the lengths of a chain, and adds the other nodes."""

    def __init__(self, mask: TreeMask, args: list[torch.Tensor], options: dict[str, Any]) -> None:
        self.batch_shape = (len(mask.seq_lens), mask.chain_query_len)
        self.workspace_key: Hashable = ("tree", args[0].shape, args[1].shape[2])
        self._extra_keys, self._options = mask.extra_keys, options
        *self._args, output = args
        self._out = [output, output.new_empty(1, dtype=torch.float32)]

    def run(self, seq_lens: list[int], workspace: torch.Tensor | None = None) -> None:
        torch_npu.npu_fused_infer_attention_score.out(
            *self._args,
            **self._options,
            actual_seq_lengths_kv=[length + self._extra_keys for length in seq_lens],
            workspace=workspace,
            out=self._out,
        )

    def new_workspace(self) -> torch.Tensor:
        longest = [self._options["atten_mask"].shape[-1]] * self.batch_shape[0]
        workspace: torch.Tensor = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            *self._args, **self._options, actual_seq_lengths_kv=longest
        )
        return workspace

    def release_activations(self) -> None:
        weak = torch_npu._C._weak_ref_tensor
        for name in ("block_table", "atten_mask"):
            self._options[name] = weak(self._options[name])
        self._args[0], self._out[0] = weak(self._args[0]), weak(self._out[0])


class NpuTreeAttention:
    """Implements `TreeAttention`. Layers with the same window share one mask."""

    def __init__(self, mask: TreeMask) -> None:
        self._mask = mask
        self._hidden: dict[int | None, torch.Tensor] = {}

    def __call__(
        self, layer: Attention, query: torch.Tensor, block_table: torch.Tensor, output: torch.Tensor
    ) -> None:
        mask, cache = self._mask, PagedCache.of(layer.kv_cache)
        impl = cast(NpuAttentionImpl, layer.impl)
        rows, block_size, window = len(mask.seq_lens), cache.keys.shape[1], impl.sliding_window
        if window not in self._hidden:
            self._hidden[window] = hidden_keys(mask, block_table.shape[1] * block_size, window)
        by_request = (rows, mask.query_len, impl.num_heads, impl.head_size)
        args = [
            query.contiguous().view(by_request),
            cache.keys,
            cache.values,
            output.view(by_request),
        ]
        options = {
            "block_table": cache.blocks(block_table[:rows]),
            "block_size": block_size,
            "num_heads": impl.num_heads,
            "num_key_value_heads": impl.num_kv_heads,
            "scale": impl.scale,
            "input_layout": "BSND",
            "atten_mask": self._hidden[window],
            "sparse_mode": _FULL_MASK,
        }
        # Trees run only from graphs, so an eager call is a warm-up on pad rows.
        padding = [mask.chain_query_len + max(mask.draft_step - 1, 0)] * rows
        run_or_capture(_TreeCall(mask, args, options), mask.draft_step, padding)
