"""A paged KV cache with known contents, and attention over it computed on the CPU."""

from types import SimpleNamespace

import numpy as np
import torch

from vllm_accel.backends.base import Lengths
from vllm_accel.backends.npu.attention import NpuAttentionImpl, NpuMetadata
from vllm_accel.backends.npu.fused_attention import new_causal_mask

BLOCK = 128
MAX_REQS = 6
MAX_BLOCKS = 3
MAX_LEN = MAX_BLOCKS * BLOCK


class PagedLayer:
    """One attention layer. Each request owns scattered blocks that are full of random data."""

    def __init__(
        self,
        head_size=128,
        window=None,
        dtype=torch.bfloat16,
        heads=4,
        kv_heads=2,
        whole_pages=False,  # each block's values follow its keys
    ):
        self.generator = torch.Generator().manual_seed(0)
        self.heads, self.kv_heads, self.head_size = heads, kv_heads, head_size
        self.window, self.dtype = window, dtype
        self.impl = NpuAttentionImpl(
            heads, head_size, head_size**-0.5, kv_heads, sliding_window=window
        )
        owned = MAX_REQS * MAX_BLOCKS
        self.table_cpu = (torch.randperm(owned, generator=self.generator) + 1).view(MAX_REQS, -1)
        self.table = self.table_cpu.int().npu()
        self.cache_cpu = self.random(2, owned + 1, BLOCK, kv_heads * head_size)
        self.cache = self.cache_cpu.npu().transpose(0, 1)
        if whole_pages:
            self.cache = self.cache.contiguous()
        self.mask = new_causal_mask(torch.device("npu"))

    def random(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def queries(self, num_tokens):
        # Large, so that each attends to few keys and a length that is off by one shows.
        return 3 * self.random(num_tokens, self.heads, self.head_size)

    def metadata(self, query_lens, seq_lens):
        return NpuMetadata(
            torch.tensor([0, *np.cumsum(query_lens)], dtype=torch.int32),
            torch.tensor(seq_lens, dtype=torch.int32),
            self.table[: len(query_lens)],
            self.mask,
            SimpleNamespace(max_model_len=MAX_LEN),
        )

    def attend(self, query, metadata, output=None):
        if output is None:
            output = torch.full_like(query, torch.nan)
        return self.impl.forward(None, query, None, None, self.cache, metadata, output)

    def expected(self, query, query_lens, seq_lens):
        outputs = []
        for row, (q, seq_len) in enumerate(zip(query.split(query_lens), seq_lens, strict=True)):
            blocks = self.cache_cpu[:, self.table_cpu[row]]
            k, v = blocks.view(2, MAX_LEN, self.kv_heads, -1)[:, :seq_len].float().transpose(1, 2)
            distance = torch.arange(seq_len - len(q), seq_len)[:, None] - torch.arange(seq_len)
            visible = (distance >= 0) & (distance < (self.window or seq_len))
            attended = torch.nn.functional.scaled_dot_product_attention(
                q.float().transpose(0, 1), k, v, visible, enable_gqa=True
            )
            outputs.append(attended.transpose(0, 1))
        return torch.cat(outputs)

    def check(self, output, query, query_lens, seq_lens):
        real = sum(query_lens)
        expected = self.expected(query[:real], query_lens, seq_lens)
        torch.testing.assert_close(output[:real].cpu().float(), expected, atol=0.03, rtol=0.02)


def lengths(query_len, seq_lens):
    return Lengths(np.full(len(seq_lens), query_len), np.array(seq_lens))
