"""Paged attention as calls of `npu_fused_infer_attention_score`, in documented layouts only.

The operator's page allows ragged batches (layout TND) for head size 128 alone. Other head
sizes use BSND, where a batch is rectangular, and so take one call for each run of requests
with equal query lengths. vLLM sorts a batch by query length, so the runs are few.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
import torch_npu

_RAGGED_HEAD_SIZE = 128
_MASK_SIZE = 2048
# Values of `sparse_mode`. Both align the last query with the last key.
_CAUSAL = 3
_BAND = 4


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
        # The block size is a power of two, so the mask leaves a block's first slot.
        return slots if self.spread == 1 else slots + (slots & -self.keys.shape[1])


@dataclass(frozen=True)
class AttentionInputs:
    """One layer's share of a forward pass, but for its queries."""

    key_cache: torch.Tensor  # [num_blocks, block_size, num_kv_heads * head_size]
    value_cache: torch.Tensor  # the same
    block_table: torch.Tensor  # [num_reqs, max_blocks]
    mask: torch.Tensor
    scale: float
    sliding_window: int | None


class AttentionCall:
    """One call, with every argument fixed but the sequence lengths."""

    def __init__(
        self,
        query: torch.Tensor,
        output: torch.Tensor,
        inputs: AttentionInputs,
        rows: slice,
        query_lens: list[int],
    ) -> None:
        """`query` and `output` are [T, N, D] for a ragged batch, and otherwise [B, S, N, D]."""
        self.rows = rows
        self.batch_shape = (len(query_lens), max(query_lens))
        num_heads, head_size = query.shape[-2:]
        _, block_size, kv_width = inputs.key_cache.shape
        self._capacity = inputs.block_table.shape[1] * block_size
        self._args = (query, inputs.key_cache, inputs.value_cache)
        # The second output is the log-sum-exp, which stays unwritten.
        self._out = [output, query.new_empty(1, dtype=torch.float32)]
        self._options: dict[str, Any] = {
            "block_table": inputs.block_table[rows],
            "block_size": block_size,
            "num_heads": num_heads,
            "num_key_value_heads": kv_width // head_size,
            "scale": inputs.scale,
        }
        if query.dim() == 3:
            self._options |= {
                "input_layout": "TND",
                "actual_seq_lengths": [*accumulate(query_lens)],
            }
        else:
            self._options |= {"input_layout": "BSND", "actual_seq_lengths": query_lens}
        if inputs.sliding_window is not None:
            self._options |= {"atten_mask": inputs.mask, "sparse_mode": _BAND}
            self._options |= {"pre_tokens": inputs.sliding_window - 1, "next_tokens": 0}
        elif query.dim() == 3 or query.shape[1] > 1:
            self._options |= {"atten_mask": inputs.mask, "sparse_mode": _CAUSAL}
        self.workspace_key: Hashable = (query.shape, kv_width, inputs.sliding_window)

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


def attention_calls(
    query: torch.Tensor, output: torch.Tensor, inputs: AttentionInputs, query_lens: list[int]
) -> Iterator[AttentionCall]:
    """The calls that fill `output`, [T, N, D]. Run each before asking for the next."""
    query = query.contiguous()
    windowed = inputs.sliding_window is not None
    if query.shape[-1] == _RAGGED_HEAD_SIZE and not (windowed and max(query_lens) == 1):
        yield AttentionCall(query, output, inputs, slice(len(query_lens)), query_lens)
        return

    first_row = first_token = 0
    for query_len, run in groupby(query_lens):
        run_lens = list(run)
        rows = slice(first_row, first_row + len(run_lens))
        tokens = slice(first_token, first_token + sum(run_lens))
        first_row, first_token = rows.stop, tokens.stop
        run_query = query[tokens].unflatten(0, (-1, query_len))
        run_output = output[tokens].unflatten(0, (-1, query_len))
        if windowed and query_len == 1:
            # With S = 1 the operator takes its decode branch, which ignores the band. A second
            # row, beyond the actual length, keeps it in the other branch.
            wide_query = torch.cat((run_query, run_query), dim=1)
            wide_output = torch.empty_like(wide_query)
            yield AttentionCall(wide_query, wide_output, inputs, rows, run_lens)
            run_output.copy_(wide_output[:, :1])
        else:
            yield AttentionCall(run_query, run_output, inputs, rows, run_lens)
