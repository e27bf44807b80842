"""Paged attention as one call of `npu_fused_infer_attention_score`, in layout TND.

The operator's page allows that layout for head size 128 alone. CANN 9 takes any size up to 256
when the cache is paged and has three dimensions, and vllm-ascend relies on it.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch_npu

_MASK_SIZE = 2048
_UNMASKED = 0  # the `sparse_mode` that takes no mask
# Values of `sparse_mode`. Both align the last query with the last key.
CAUSAL = 3
BAND = 4


def new_causal_mask(device: torch.device) -> torch.Tensor:
    """The fixed tile from which the operator makes causal and band masks of any size."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8, device="cpu").triu(1).to(device)


class PagedCache(NamedTuple):
    """A layer's keys and its values as two contiguous tensors, which the operators need.

    A hybrid's recurrent layers use the same pages, so there each block's values follow its
    keys. Both tensors then span the whole cache, one half-page apart, and only every other
    block of each is used.
    """

    keys: torch.Tensor  # [num_blocks * spread - spread + 1, block_size, num_kv_heads * head_size]
    values: torch.Tensor  # the same
    spread: int  # 1, or 2 where keys and values alternate

    @classmethod
    def of(cls, kv_cache: torch.Tensor) -> "PagedCache":
        """`kv_cache` is [num_blocks, 2, block_size, num_kv_heads * head_size]."""
        if kv_cache.is_contiguous():
            halves = kv_cache.flatten(0, 1)
            return cls(halves[:-1], halves[1:], spread=2)
        return cls(kv_cache[:, 0], kv_cache[:, 1], spread=1)

    def blocks(self, block_table: torch.Tensor) -> torch.Tensor:
        return block_table if self.spread == 1 else block_table * self.spread

    def slots(self, slots: torch.Tensor) -> torch.Tensor:
        # The block size is a power of two, so the mask leaves a block's first slot. A pad
        # token's slot stays negative, and the operator skips it.
        return slots if self.spread == 1 else slots + (slots & -self.keys.shape[1])


@dataclass(frozen=True)
class AttentionInputs:
    """One layer's share of a forward pass, but for its queries."""

    key_cache: torch.Tensor  # [num_blocks, block_size, num_kv_heads * head_size]
    value_cache: torch.Tensor  # the same
    block_table: torch.Tensor  # [num_reqs, max_blocks]
    mask: torch.Tensor | None  # None if every query sees every key
    scale: float
    sliding_window: int | None


class AttentionCall:
    """One call, with every argument fixed but the sequence lengths."""

    def __init__(
        self,
        query: torch.Tensor,  # [T, num_heads, head_size]
        output: torch.Tensor,  # the same
        inputs: AttentionInputs,
        query_lens: list[int],
    ) -> None:
        self.batch_shape = (len(query_lens), max(query_lens))
        num_heads, head_size = query.shape[-2:]
        _, block_size, kv_width = inputs.key_cache.shape
        self._capacity = inputs.block_table.shape[1] * block_size
        self._args = (query.contiguous(), inputs.key_cache, inputs.value_cache)
        # The second output is the log-sum-exp, which stays unwritten.
        self._out = [output, query.new_empty(1, dtype=torch.float32)]
        self._options: dict[str, Any] = {
            "block_table": inputs.block_table[: len(query_lens)],
            "block_size": block_size,
            "num_heads": num_heads,
            "num_key_value_heads": kv_width // head_size,
            "scale": inputs.scale,
            "input_layout": "TND",
            "actual_seq_lengths": [*accumulate(query_lens)],
            "atten_mask": inputs.mask,
            "sparse_mode": CAUSAL,
        }
        if inputs.sliding_window is not None:
            window = {"pre_tokens": inputs.sliding_window - 1, "next_tokens": 0}
            self._options |= {"sparse_mode": BAND, **window}
        if inputs.mask is None:
            self._options["sparse_mode"] = _UNMASKED
        mode = (self._options["sparse_mode"], inputs.sliding_window)
        self.workspace_key: Hashable = (query.shape, kv_width, mode)

    def run(self, seq_lens: list[int], workspace: torch.Tensor | None = None) -> None:
        torch_npu.npu_fused_infer_attention_score.out(
            *self._args,
            **self._options,
            actual_seq_lengths_kv=seq_lens,
            workspace=workspace,
            out=self._out,
        )

    def new_workspace(self) -> torch.Tensor:
        longest = [self._capacity] * self.batch_shape[0]
        workspace: torch.Tensor = torch_npu._npu_fused_infer_attention_score_get_max_workspace(
            *self._args, **self._options, actual_seq_lengths_kv=longest
        )
        return workspace

    def release_activations(self) -> None:
        """Keep only the addresses of what a graph's pool may own."""
        weak = torch_npu._C._weak_ref_tensor
        self._options["block_table"] = weak(self._options["block_table"])
        self._args = (weak(self._args[0]), *self._args[1:])
        self._out[0] = weak(self._out[0])
