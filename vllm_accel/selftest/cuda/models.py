"""Random dense models, and decode batches for them."""

from typing import NamedTuple

import torch

from vllm_accel.backends.fused_pass import DecodeBatch, DenseLayer, DenseModel, LayerCache, Linear
from vllm_accel.selftest.cuda import reference

BLOCK_SIZE, POSITIONS = 16, 2048


class Sizes(NamedTuple):
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    biases: bool = False
    qk_norm: bool = False


ODD = Sizes(200, 168, 3, 1, 48, biases=True)
SMOLLM2_360M = Sizes(960, 2560, 15, 5, 64)
LLAMA_8B = Sizes(4096, 14336, 32, 8, 128)
QWEN3_8B = Sizes(4096, 12288, 32, 8, 128, qk_norm=True)


def make_model(
    sizes: Sizes,
    dtype: torch.dtype,
    windows: tuple[int | None, ...] = (None,),
    taps: tuple[int, ...] = (),
    fill: bool = True,
) -> DenseModel:
    """One layer for each of `windows`. Without `fill`, the weights take no memory or time."""

    def linear(outputs: int, inputs: int) -> Linear:
        weight = torch.empty(outputs, inputs, dtype=dtype)
        bias = (0.3 * torch.randn(outputs)).to(dtype) if sizes.biases else None
        return Linear(weight.normal_(std=inputs**-0.5) if fill else weight, bias)

    def norm(width: int = sizes.hidden) -> torch.Tensor:
        return (0.5 + torch.rand(width)).to(dtype)

    size = sizes.head_size
    layers = [
        DenseLayer(
            attention_norm=norm(),
            qkv=linear((sizes.heads + 2 * sizes.kv_heads) * size, sizes.hidden),
            qk_norms=(norm(size), norm(size)) if sizes.qk_norm else None,
            scale=size**-0.5,
            window=window,
            output=linear(sizes.hidden, sizes.heads * size),
            mlp_norm=norm(),
            gate_up=linear(2 * sizes.intermediate, sizes.hidden),
            down=linear(sizes.hidden, sizes.intermediate),
        )
        for window in windows
    ]
    angles = torch.arange(POSITIONS)[:, None] * 1000 ** -torch.linspace(0, 1, size // 2)
    rotations = torch.cat([angles.cos(), angles.sin()], 1).to(dtype)
    return DenseModel(layers, norm(), 0.01, rotations, taps)  # an epsilon large enough to matter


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
        caches.append(LayerCache(cache, table, slots.flatten()))
    positions = (contexts + sees.sum(2) - 1).flatten()
    # Tokens of unlike norms, so that a row with another's scale shows.
    embeddings = torch.randn(len(positions), sizes.hidden) * (0.1 + torch.rand(len(positions), 1))
    ancestors = reference.as_bits(sees) if tree else None
    return DecodeBatch(embeddings.to(dtype), positions, lengths, query_len, caches, ancestors), sees
