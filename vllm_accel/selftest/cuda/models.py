"""Random models, and decode batches for them."""

from typing import Literal, NamedTuple

import torch
from triton import cdiv

from vllm_accel.backends.fused_pass import (
    FP8_GROUP,
    Attention,
    DecodeBatch,
    DeltaNet,
    DeltaRule,
    Experts,
    Fp8,
    FusedLayer,
    FusedModel,
    LayerCache,
    LayerState,
    Linear,
    Mlp,
    Norm,
    Ring,
    Rotary,
    SharedExpert,
)
from vllm_accel.selftest.cuda import reference
from vllm_accel.selftest.cuda.decoder import FP8

BLOCK_SIZE, POSITIONS = 16, 2048
EPS = 0.01  # large enough to matter
TAPS, _MOST_DRAFTS, _WINDOW = 4, 5, 8


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    biases: bool = False
    qk_norm: bool = False
    # The weights' scales. With "static" they are by tensor, and so is a fixed one for the inputs.
    fp8: Literal["block", "channel", "tensor", "static"] | None = None
    fp8_cache: bool = False
    experts: int = 0
    top_k: int = 0
    # Qwen3.5's gates, offset norms, partial M-RoPE and shared expert. Odd layers are recurrent.
    hybrid: bool = False
    # Its recurrent layers have ReplaySSM's ring. Otherwise drafts go through `DeltaNet.recur`.
    ring: bool = False


ODD = Sizes(200, 168, 3, 1, 48, biases=True)
ODD_FP8 = Sizes(208, 176, 3, 1, 48, biases=True, fp8="block")
ODD_EXPERTS = Sizes(208, 144, 2, 1, 128, qk_norm=True, experts=11, top_k=3)
SMOLLM2_360M = Sizes(960, 2560, 15, 5, 64)
LLAMA_8B = Sizes(4096, 14336, 32, 8, 128)
QWEN3_8B = Sizes(4096, 12288, 32, 8, 128, qk_norm=True)
QWEN3_30B_FP8 = Sizes(2048, 768, 32, 4, 128, qk_norm=True, fp8="block", experts=128, top_k=8)
QWEN3_5_35B_FP8 = QWEN3_30B_FP8._replace(
    intermediate=512, heads=16, kv_heads=2, head_size=256, experts=256, hybrid=True
)


def _value_heads(sizes: Sizes) -> tuple[int, int]:
    """The number and size of a recurrent layer's. Each key head serves two of them."""
    size = min(sizes.head_size, 128)
    return sizes.heads * sizes.head_size // size, size


class _Parts(NamedTuple):
    sizes: Sizes
    dtype: torch.dtype
    fill: bool

    def random(self, *shape: int, std: float, dtype: torch.dtype) -> torch.Tensor:
        return (
            (torch.randn(shape) * std).to(dtype) if self.fill else torch.empty(shape, dtype=dtype)
        )

    def linear(self, *shape: int) -> Linear:
        *experts, outputs, inputs = shape
        bias = (0.3 * torch.randn(outputs)).to(self.dtype) if self.sizes.biases else None
        if (kind := self.sizes.fp8) is None:
            return Linear(self.random(*shape, std=inputs**-0.5, dtype=self.dtype), bias)
        rows = {"block": FP8_GROUP, "channel": 1}.get(kind, outputs)
        groups = cdiv(inputs, FP8_GROUP) if kind == "block" else 1
        scales = (0.5 + torch.rand(*experts, cdiv(outputs, rows), groups)) * inputs**-0.5 / 32
        input_scale = torch.tensor(0.01) if kind == "static" else None
        fp8 = Fp8(scales, rows, kind == "block", input_scale)
        return Linear(self.random(*shape, std=32, dtype=FP8), bias, fp8)

    def norm(self, width: int) -> Norm:
        offset = 1.0 if self.sizes.hybrid else 0.0
        return Norm((0.5 - offset + torch.rand(width)).to(self.dtype), EPS, offset)

    def attention(self, window: int | None) -> Attention:
        sizes, size = self.sizes, self.sizes.head_size
        pairs = size // 8 if sizes.hybrid else size // 2
        angles = torch.arange(POSITIONS)[:, None] * 1000 ** -torch.linspace(0, 1, pairs)
        table = torch.cat([angles.cos(), angles.sin()], 1).to(self.dtype)
        query_rows = 2 * sizes.heads if sizes.hybrid else sizes.heads
        return Attention(
            qkv=self.linear((query_rows + 2 * sizes.kv_heads) * size, sizes.hidden),
            output=self.linear(sizes.hidden, sizes.heads * size),
            rotary=Rotary(table, torch.arange(pairs) % 3 if sizes.hybrid else None),
            head_size=size,
            scale=size**-0.5,
            window=window,
            qk_norms=(self.norm(size), self.norm(size)) if sizes.qk_norm else None,
            gated=sizes.hybrid,
            cache_scales=(torch.tensor(0.7), torch.tensor(1.3)) if sizes.fp8_cache else None,
        )

    def delta_net(self) -> DeltaNet:
        """`recur` is not the pass's own work, so anything that reads both inputs will do."""
        hidden, (heads, size) = self.sizes.hidden, _value_heads(self.sizes)
        width = heads * size
        return DeltaNet(
            qkvz=self.linear(3 * width, hidden),
            ba=Linear(self.random(2 * heads, hidden, std=hidden**-0.5, dtype=self.dtype)),
            output=self.linear(hidden, width),
            recur=lambda qkvz, ba: qkvz[:, -width:] + ba[:, -1:],
            rule=DeltaRule(
                convolution=self.random(2 * width, TAPS, std=0.5, dtype=self.dtype),
                log_decay=torch.randn(heads) - 1,
                step_bias=torch.randn(heads).to(self.dtype),
                norm=Norm((0.5 + torch.rand(size)).to(self.dtype), EPS),
            ),
        )

    def mlp(self, *experts: int) -> Mlp:
        hidden, inner = self.sizes.hidden, self.sizes.intermediate
        return Mlp(self.linear(*experts, 2 * inner, hidden), self.linear(*experts, hidden, inner))

    def experts(self) -> Experts:
        sizes = self.sizes
        gates = self.random(
            sizes.experts + 1, sizes.hidden, std=sizes.hidden**-0.5, dtype=self.dtype
        )
        routed = self.mlp(sizes.experts)
        return Experts(
            router=gates[1:].clone(),
            top_k=sizes.top_k,
            renormalize=True,
            gate_up=routed.gate_up,
            down=routed.down,
            run=sizes.intermediate,
            shared=SharedExpert(self.mlp(), gates[:1]) if sizes.hybrid else None,
        )


def make_model(
    sizes: Sizes,
    dtype: torch.dtype,
    windows: tuple[int | None, ...] = (None,),
    taps: tuple[int, ...] = (),
    fill: bool = True,
) -> FusedModel:
    """One layer for each of `windows`. Without `fill`, the weights take no memory or time."""
    parts = _Parts(sizes, dtype, fill)
    layers = [
        FusedLayer(
            mixer_norm=parts.norm(sizes.hidden),
            mixer=parts.delta_net() if sizes.hybrid and index % 2 else parts.attention(window),
            ffn_norm=parts.norm(sizes.hidden),
            ffn=parts.experts() if sizes.experts else parts.mlp(),
        )
        for index, window in enumerate(windows)
    ]
    return FusedModel(layers, parts.norm(sizes.hidden), taps)


def make_batch(
    sizes: Sizes,
    dtype: torch.dtype,
    seq_lens: list[int],
    query_len: int,
    layers: int = 1,
    tree: bool = False,
) -> tuple[DecodeBatch, torch.Tensor]:
    """The batch, and which query tokens see which. A row of length 0 is padding."""
    sees = (reference.random_trees if tree else reference.chains)(len(seq_lens), query_len)
    lengths = torch.tensor(seq_lens, dtype=torch.int32)
    contexts = (lengths[:, None] - query_len).clamp(min=0)
    caches = []
    for _ in range(layers):
        cache, table = reference.paged_cache(
            seq_lens, sizes.kv_heads, sizes.head_size, BLOCK_SIZE, dtype
        )
        indices = contexts + torch.arange(query_len)
        rows = [reference.slots_of(*row, BLOCK_SIZE) for row in zip(table, indices, strict=True)]
        slots = torch.stack(rows).masked_fill(lengths[:, None] == 0, -1)
        caches.append(
            LayerCache(cache.to(FP8) if sizes.fp8_cache else cache, table, slots.flatten())
        )
    positions = (contexts + sees.sum(2) - 1).flatten()
    # Tokens of unlike norms, so that a row with another's scale shows.
    embeddings = torch.randn(len(positions), sizes.hidden) * (0.1 + torch.rand(len(positions), 1))
    if sizes.hybrid:
        positions = torch.stack([positions, positions + 7, positions // 2])
    ancestors = reference.as_bits(sees) if tree else None
    batch = DecodeBatch(embeddings.to(dtype), positions, lengths, query_len, caches, ancestors)
    if sizes.hybrid and (sizes.ring or query_len == 1):
        batch = batch._replace(states=[_make_state(sizes, dtype, lengths) for _ in range(layers)])
    return batch, sees


def _make_state(sizes: Sizes, dtype: torch.dtype, lengths: torch.Tensor) -> LayerState:
    (heads, size), blocks = _value_heads(sizes), len(lengths) + 1
    drafts = _MOST_DRAFTS if sizes.ring else 0
    state = LayerState(
        convolution=torch.randn(blocks, TAPS - 1 + drafts, 2 * heads * size).to(dtype).mT,
        recurrent=torch.randn(blocks, heads, size, size),
        blocks=(1 + torch.randperm(len(lengths))).int().masked_fill(lengths == 0, 0),
    )
    if not sizes.ring:
        return state
    rows = _WINDOW + drafts + 2
    ring = Ring(
        updates=torch.randn(blocks, heads, rows, size),
        keys=torch.randn(blocks, heads // 2, rows, size) * size**-0.5,
        decays=-torch.rand(blocks, heads, rows),
        oldest=torch.randint(rows, (blocks,), dtype=torch.int32),
        counts=torch.randint(_WINDOW + 1, (blocks,), dtype=torch.int32),
        window=_WINDOW,
    )
    accepted = 1 + torch.randint(drafts + 1, (len(lengths),), dtype=torch.int32)
    return state._replace(ring=ring, accepted=accepted)
