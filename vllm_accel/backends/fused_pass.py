"""A dense decoder's pass in a device's own kernels: the interface, and what it reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch


class Linear(NamedTuple):
    weight: torch.Tensor  # [outputs, inputs]
    bias: torch.Tensor | None = None


class DenseLayer(NamedTuple):
    """A Llama-like layer. Each tensor is the model's own, so a reload in place shows here."""

    attention_norm: torch.Tensor
    qkv: Linear
    qk_norms: tuple[torch.Tensor, torch.Tensor] | None
    scale: float
    window: int | None
    output: Linear
    mlp_norm: torch.Tensor
    gate_up: Linear
    down: Linear


class DenseModel(NamedTuple):
    layers: Sequence[DenseLayer]
    final_norm: torch.Tensor
    eps: float  # of every norm
    # [positions, head_size], cosines then sines. Dimension i turns with i + head_size / 2.
    rotations: torch.Tensor
    # The drafter reads the residual stream after each of these numbers of layers.
    taps: tuple[int, ...]


class LayerCache(NamedTuple):
    kv_cache: torch.Tensor  # [blocks, kv_heads, block_size, 2 * head_size]
    block_table: torch.Tensor
    slot_mapping: torch.Tensor  # [tokens], -1 for padding


class DecodeBatch(NamedTuple):
    """Requests of `query_len` tokens each."""

    embeddings: torch.Tensor  # [tokens, hidden_size]
    positions: torch.Tensor  # [tokens]
    seq_lens: torch.Tensor  # [rows]
    query_len: int
    caches: Sequence[LayerCache]
    # [rows, query_len], for trees. Bit j is set if the token sees its request's j-th query token.
    ancestors: torch.Tensor | None = None


class FusedPass(ABC):
    """Runs a `DenseModel` on few tokens. It can be captured, and its results repeat."""

    @abstractmethod
    def __init__(self, model: DenseModel) -> None:
        """`model` must have no `unsupported_reason`."""

    @staticmethod
    @abstractmethod
    def unsupported_reason(model: DenseModel) -> str | None:
        """Why the kernels cannot take this model, if they cannot."""

    @staticmethod
    @abstractmethod
    def takes(rows: int, query_len: int) -> bool:
        """Whether the kernels can take a batch of this shape."""

    @abstractmethod
    def compile(self, batches: Iterable[DecodeBatch]) -> None:
        """Compile what these batches need, side by side, and run nothing."""

    @abstractmethod
    def __call__(self, batch: DecodeBatch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Write the caches. Return the last hidden states, and the tapped ones."""
