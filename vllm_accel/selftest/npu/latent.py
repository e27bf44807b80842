"""Latent attention: its cache write, both of its paths, and its graph updates."""

from itertools import product

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.linear import ColumnParallelLinear

from vllm_accel.backends.base import current_backend
from vllm_accel.backends.npu.attention import NpuMetadata
from vllm_accel.backends.npu.latent.backend import LatentAttentionImpl, LatentMetadata
from vllm_accel.backends.npu.latent.cache import LatentCache
from vllm_accel.backends.npu.latent.layer import cos_sin_at
from vllm_accel.backends.npu.refusals.latent import HEAD_SIZE, LATENT_SIZE, ROTARY_SIZE
from vllm_accel.selftest.compare import DTYPES, case, expect_close, normal
from vllm_accel.selftest.npu.paged import BLOCK, MAX_LEN, AttentionGraph, PagedLayer
from vllm_accel.selftest.registry import check

_MODELS = "DeepSeek and Kimi-K2"
_SCALE = 0.1
# Query lengths and sequence lengths.
_SHORT = {"decode": ([1, 1, 1], [1, 129, MAX_LEN]), "verify": ([4, 16, 2], [4, 130, 7])}
_LONG = {
    "prompts": ([17, 131], [17, 131]),
    "chunks after a prefix": ([20, 70], [131, 326]),
    "mixed": ([1, 4, 40, 3], [200, 9, 168, 300]),
}


class LatentLayer(PagedLayer):
    """A query's heads end in their rotary part. Outputs are padded to the same size."""

    def __init__(
        self,
        heads: int = 2,
        dtype: torch.dtype = torch.bfloat16,
        key_size: int = HEAD_SIZE,
        value_size: int = HEAD_SIZE,
    ) -> None:
        super().__init__(key_size + ROTARY_SIZE, dtype=dtype, heads=heads, kv_heads=1)
        self.sizes = [key_size, value_size]
        rows = self.cache_cpu.shape[1:3]
        self.latents, self.rotary_keys = (self.random(*rows, n) for n in (LATENT_SIZE, ROTARY_SIZE))
        self.latent_cache = LatentCache(
            self.latents[:, :, None].to("npu"), self.rotary_keys[:, :, None].to("npu")
        )
        self.weight = self.random(heads * sum(self.sizes), LATENT_SIZE) * LATENT_SIZE**-0.5
        expand = ColumnParallelLinear(LATENT_SIZE, len(self.weight), bias=False, disable_tp=True)
        expand.weight.data = self.weight.to("npu")
        self.latent = LatentAttentionImpl(heads, _SCALE, expand, key_size, value_size)
        self.latent.process_weights_after_loading(dtype)

    def queries(self, num_tokens: int) -> Tensor:
        return 2 * self.random(num_tokens, self.heads, self.head_size)

    def metadata(self, query_lens: list[int], seq_lens: list[int]) -> LatentMetadata:
        return LatentMetadata(**vars(super().metadata(query_lens, seq_lens)))

    def attend(self, query: Tensor, metadata: NpuMetadata, output: Tensor | None = None) -> Tensor:
        assert isinstance(metadata, LatentMetadata)
        plain, rotary = query.split([self.sizes[0], ROTARY_SIZE], dim=2)
        output = plain.new_full((len(plain), self.heads, self.sizes[1]), torch.nan)
        self.latent.attend(plain, rotary.contiguous(), self.latent_cache, metadata, output)
        return functional.pad(output, (0, self.head_size - self.sizes[1]))

    def expected(self, query: Tensor, query_lens: list[int], seq_lens: list[int]) -> Tensor:
        outputs = []
        for row, (q, seq_len) in enumerate(zip(query.split(query_lens), seq_lens, strict=True)):
            latents, rotary_keys = (
                part[self.table_cpu[row]].flatten(0, 1)[:seq_len].float()
                for part in (self.latents, self.rotary_keys)
            )
            expanded = (latents @ self.weight.float().T).view(seq_len, self.heads, -1)
            keys, values = expanded.transpose(0, 1).split(self.sizes, dim=2)
            keys = torch.cat([keys, rotary_keys.expand(self.heads, -1, -1)], dim=2)
            visible = torch.arange(seq_len - len(q), seq_len)[:, None] >= torch.arange(seq_len)
            attended = functional.scaled_dot_product_attention(
                q.float().transpose(0, 1), keys, values, visible, scale=_SCALE
            )
            outputs.append(attended.transpose(0, 1))
        return functional.pad(torch.cat(outputs), (0, self.head_size - self.sizes[1]))

    def check(
        self, output: Tensor, query: Tensor, query_lens: list[int], seq_lens: list[int]
    ) -> None:
        """Keys or queries are rounded once more than in plain attention."""
        real = sum(query_lens)
        expect_close(output[:real], self.expected(query[:real], query_lens, seq_lens), atol=0.06)


def _check_batches(layer: LatentLayer, batches: dict[str, tuple[list[int], list[int]]]) -> None:
    for name, batch in batches.items():
        with case(f"{name}, {layer.dtype}, {layer.heads} heads"):
            layer.check_batch(*batch)


def _rotated(x: Tensor, angles: Tensor) -> Tensor:
    """Turns each pair of `x`, and lists the pairs' first members before their second."""
    turned = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    turned = turned * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


@check(_MODELS)
def rotary_and_cache_writes(device: torch.device) -> None:
    """Pad tokens have slot -1, and must write nothing."""
    slots = torch.tensor([BLOCK, -1, 3 * BLOCK - 1, 7, -1])
    positions, angles = torch.tensor([0, 5, 63, 9, 9]), torch.randn(64, ROTARY_SIZE // 2)
    table = torch.cat([angles.cos(), angles.sin()], 1).to(device)
    for dtype in DTYPES:
        rows = normal(len(slots), LATENT_SIZE + ROTARY_SIZE, dtype=dtype)
        query = normal(len(slots), 2, 1, ROTARY_SIZE, dtype=dtype)
        weight = normal(LATENT_SIZE, dtype=dtype)
        expected = torch.zeros(3 * BLOCK, LATENT_SIZE + ROTARY_SIZE)
        normed = functional.rms_norm(rows[:, :LATENT_SIZE].float(), [LATENT_SIZE], eps=0.5) * weight
        new = torch.cat([normed, _rotated(rows[:, LATENT_SIZE:], angles[positions])], 1)
        expected[slots[slots >= 0]] = new[slots >= 0]
        with case(dtype):
            cos, sin = cos_sin_at(table, positions.to(device), dtype)
            cache = LatentCache(
                latents=torch.zeros(3, BLOCK, 1, LATENT_SIZE, dtype=dtype, device=device),
                rotary_keys=torch.zeros(3, BLOCK, 1, ROTARY_SIZE, dtype=dtype, device=device),
            )
            cache.write(rows.to(device), weight.to(device), 0.5, cos, sin, slots.to(device))
            expect_close(torch.cat(cache.read(torch.arange(3 * BLOCK).to(device)), 1), expected)
            rotated = torch_npu.npu_interleave_rope(query.to(device), cos, sin)
            expect_close(rotated, _rotated(query, angles[positions, None, None]))


@check(_MODELS)
def decode(device: torch.device) -> None:
    for heads, dtype in ((1, DTYPES[0]), (16, DTYPES[1]), (128, DTYPES[0])):
        _check_batches(LatentLayer(heads, dtype), _SHORT)


@check(_MODELS)
def prefill(device: torch.device) -> None:
    for dtype in DTYPES:
        _check_batches(LatentLayer(dtype=dtype), _LONG)


@check("GLM-4.7-Flash, whose heads are padded and whose prompts are cut into short queries")
def other_sizes(device: torch.device) -> None:
    _check_batches(LatentLayer(heads=5, key_size=192, value_size=256), _SHORT | _LONG)


@check(f"long prompts of {_MODELS}, whose context is read in parts")
def prefill_in_parts(device: torch.device) -> None:
    layer = LatentLayer()
    layer.latent.max_keys = 100
    _check_batches(layer, _LONG)


@check(
    f"full graphs and the fast path of {_MODELS}, and silently",
    """pass --compilation-config '{"cudagraph_mode": "PIECEWISE"}'""",
)
def graph_updates(device: torch.device) -> None:
    batches = ([4, 128, 129], [5], [MAX_LEN - 1, 7], [9, 8, 7])
    layer = LatentLayer()
    for query_len, step in product((1, 4), (0, 1)):
        with case(f"{query_len} tokens for each request, draft step {step}"):
            parameters = current_backend().new_graph_parameters()
            graph = AttentionGraph(parameters, [(layer, step)], 3, query_len)
            for compare in [graph.replay(seq_lens) for seq_lens in batches]:
                compare()
