"""A paged KV cache with known contents, and attention over it computed on the CPU."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm_accel.backends.base import GraphParameters, Lengths, LengthSource
from vllm_accel.backends.npu.attention import NpuAttentionImpl, NpuMetadata
from vllm_accel.backends.npu.fused_attention import new_causal_mask
from vllm_accel.selftest.compare import expect_close, stand_in

BLOCK = 128
MAX_REQS = 6
MAX_BLOCKS = 3
MAX_LEN = MAX_BLOCKS * BLOCK


class PagedLayer:
    """One attention layer. Each request owns scattered blocks that are full of random data."""

    def __init__(
        self,
        head_size: int = 128,
        window: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        heads: int = 4,
        kv_heads: int = 2,
        whole_pages: bool = False,  # each block's values follow its keys, as in a hybrid
        table: Tensor | None = None,  # [num_reqs, max_blocks], in place of the scattered blocks
    ) -> None:
        self.generator = torch.Generator().manual_seed(0)
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.window, self.dtype = window, dtype
        self.impl = NpuAttentionImpl(
            heads, head_size, head_size**-0.5, kv_heads, sliding_window=window
        )
        if table is None:
            owned = torch.randperm(MAX_REQS * MAX_BLOCKS, generator=self.generator)
            table = (owned + 1).view(MAX_REQS, -1)
        self.table_cpu, self.table = table, table.int().to("npu")
        self.cache_cpu = self.random(2, int(table.max()) + 1, BLOCK, kv_heads * head_size)
        self.cache = self.cache_cpu.to("npu").transpose(0, 1)
        if whole_pages:
            self.cache = self.cache.contiguous()
        self.mask: Tensor | None = new_causal_mask(torch.device("npu"))

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def queries(self, num_tokens: int) -> Tensor:
        # Large, so that each attends to few keys and a length that is off by one shows.
        return 3 * self.random(num_tokens, self.heads, self.head_size)

    def metadata(self, query_lens: list[int], seq_lens: list[int]) -> NpuMetadata:
        return NpuMetadata(
            torch.tensor([0, *np.cumsum(query_lens)], dtype=torch.int32),
            torch.tensor(seq_lens, dtype=torch.int32),
            self.table[: len(query_lens)],
            self.mask,
            stand_in(max_model_len=self.table.shape[1] * BLOCK),
        )

    def attend(self, query: Tensor, metadata: NpuMetadata, output: Tensor | None = None) -> Tensor:
        if output is None:
            output = torch.full(query.shape, torch.nan, dtype=query.dtype, device=query.device)
        return self.impl.forward(stand_in(), query, query, query, self.cache, metadata, output)

    def expected(self, query: Tensor, query_lens: list[int], seq_lens: list[int]) -> Tensor:
        outputs = []
        for row, (q, seq_len) in enumerate(zip(query.split(query_lens), seq_lens, strict=True)):
            blocks = self.cache_cpu[:, self.table_cpu[row]].flatten(1, 2)[:, :seq_len]
            k, v = blocks.unflatten(2, (self.kv_heads, -1)).float().transpose(1, 2)
            distance = torch.arange(seq_len - len(q), seq_len)[:, None] - torch.arange(seq_len)
            visible = (distance >= 0) & (distance < (self.window or seq_len))
            visible |= self.mask is None
            attended = torch.nn.functional.scaled_dot_product_attention(
                q.float().transpose(0, 1), k, v, visible, enable_gqa=True
            )
            outputs.append(attended.transpose(0, 1))
        return torch.cat(outputs)

    def check(
        self, output: Tensor, query: Tensor, query_lens: list[int], seq_lens: list[int]
    ) -> None:
        real = sum(query_lens)
        expect_close(output[:real], self.expected(query[:real], query_lens, seq_lens), atol=0.03)

    def check_batch(self, query_lens: list[int], seq_lens: list[int]) -> None:
        query = self.queries(sum(query_lens))
        output = self.attend(query.to("npu"), self.metadata(query_lens, seq_lens))
        self.check(output, query, query_lens, seq_lens)


def lengths(query_len: int, seq_lens: list[int]) -> Lengths:
    return Lengths(np.full(len(seq_lens), query_len), np.array(seq_lens))


class AttentionGraph:
    """Attention calls over one uniform batch. `passes` holds a layer and a draft step for each."""

    def __init__(
        self,
        parameters: GraphParameters,
        passes: list[tuple[PagedLayer, int]],
        num_reqs: int,
        query_len: int,
        key: int = 0,
    ) -> None:
        self.parameters, self.passes, self.key = parameters, passes, key
        self.query_len = query_len
        self.query = passes[0][0].queries(num_reqs * query_len)
        self._query = self.query.to("npu")
        self.outputs = [torch.empty_like(self._query) for _ in passes]
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph), parameters.recording(key):
            for (layer, step), output in zip(passes, self.outputs, strict=True):
                metadata = layer.metadata([query_len] * num_reqs, [query_len] * num_reqs)
                metadata.draft_step = step
                # Temporaries of the graph's pool, as in a model.
                output.copy_(layer.attend(self._query.clone(), metadata))

    def replay(self, seq_lens: list[int], source: LengthSource | None = None) -> Callable[[], None]:
        """Draft step s is s tokens longer. Returns a check that may wait for the device."""
        source = source or (lambda step: lengths(self.query_len, [n + step for n in seq_lens]))
        self.parameters.replay(self.key, self.graph.replay, source)
        outputs = [output.clone() for output in self.outputs]

        def check() -> None:
            query_lens = [self.query_len] * len(seq_lens)
            for (layer, step), output in zip(self.passes, outputs, strict=True):
                layer.check(output, self.query, query_lens, [n + step for n in seq_lens])

        return check
