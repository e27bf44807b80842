"""A decoder's pass in a device's own kernels: the interface, and what it reads.

A layer is a mixer and a feed-forward block, and both are made of `Linear`s. Each tensor is the
model's own, so a reload in place shows here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

FP8_GROUP = 128
# Those of vLLM's that hold a layer's cache as a `LayerCache` says, whatever its strides.
ATTENTION_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN")


class Fp8(NamedTuple):
    """The scales of an FP8 weight, and how its inputs are rounded to FP8.

    Inputs get a scale for each `FP8_GROUP` of them if `grouped`. Otherwise they get `input_scale`,
    or without it a scale for each token.
    """

    scales: Tensor  # fp32 [..., outputs / rows_per_scale, groups of inputs or 1]
    rows_per_scale: int
    grouped: bool
    input_scale: Tensor | None = None


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs], or [experts, outputs, inputs]
    bias: Tensor | None = None
    fp8: Fp8 | None = None

    def is_like(self, other: "Linear") -> bool:
        """Whether one kernel can take either, with the same inputs."""
        if self.fp8 and other.fp8:
            dynamic = self.fp8.input_scale is None and other.fp8.input_scale is None
            same_format = dynamic and self.fp8.scales.shape[-2:] == other.fp8.scales.shape[-2:]
        else:
            same_format = self.fp8 is other.fp8
        return same_format and self.weight.shape[-2:] == other.weight.shape[-2:]


class Norm(NamedTuple):
    """An RMSNorm that multiplies by `offset + weight`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


class Rotary(NamedTuple):
    # [positions, rotated dimensions], cosines then sines. The first half turns with the second.
    table: Tensor
    # [rotated dimensions / 2], for M-RoPE: the row of `DecodeBatch.positions` that turns each pair.
    axes: Tensor | None = None


class Attention(NamedTuple):
    qkv: Linear
    output: Linear
    rotary: Rotary
    head_size: int
    scale: float
    window: int | None = None
    qk_norms: tuple[Norm, Norm] | None = None
    # Whether each query head is followed by a gate, whose sigmoid multiplies that head's output.
    gated: bool = False
    # Of the keys and of the values, if the cache is FP8.
    cache_scales: tuple[Tensor, Tensor] | None = None


class DeltaRule(NamedTuple):
    """The weights between Gated DeltaNet's projections. Both of its activations are SiLU."""

    convolution: Tensor  # [channels, taps], over the queries, keys and values
    log_decay: Tensor  # [value_heads], the checkpoint's A_log
    step_bias: Tensor  # [value_heads], its dt_bias
    norm: Norm  # of one value head


class DeltaNet(NamedTuple):
    qkvz: Linear
    ba: Linear
    output: Linear
    # From the two projections to the input of `output`. It updates the layer's own states.
    recur: Callable[[Tensor, Tensor], Tensor]
    # The same function for a batch that has `states`. None where each draft has a state.
    rule: DeltaRule | None = None


class Mlp(NamedTuple):
    gate_up: Linear  # all gate rows, then all up rows
    down: Linear


class SharedExpert(NamedTuple):
    """One more expert of the same size and format, which every token takes."""

    mlp: Mlp
    gate: Tensor  # [1, hidden_size], whose sigmoid weighs it


class Experts(NamedTuple):
    """Each token takes the experts with the largest logits, weighted by their softmax."""

    router: Tensor  # [experts, hidden_size]
    top_k: int
    renormalize: bool
    gate_up: Linear
    down: Linear
    # In `gate_up`, runs of this many gate rows and up rows take turns.
    run: int
    up_first: bool = False
    shared: SharedExpert | None = None


class FusedLayer(NamedTuple):
    mixer_norm: Norm
    mixer: Attention | DeltaNet
    ffn_norm: Norm
    ffn: Mlp | Experts

    def linears(self) -> list[Linear]:
        return [part for part in (*self.mixer, *self.ffn) if isinstance(part, Linear)]


class FusedModel(NamedTuple):
    layers: Sequence[FusedLayer]
    final_norm: Norm
    # The drafter reads the residual stream after each of these numbers of layers.
    taps: tuple[int, ...]


class LayerCache(NamedTuple):
    kv_cache: Tensor  # [blocks, kv_heads, block_size, 2 * head_size]
    block_table: Tensor
    slot_mapping: Tensor  # [tokens], -1 for padding


class Ring(NamedTuple):
    """ReplaySSM's record of the tokens since a recurrent state was written.

    A step appends a row for each token. vLLM moves the two counters once the drafts are verified.
    """

    updates: Tensor  # [blocks, value_heads, ring rows, value_size]
    keys: Tensor  # [blocks, key_heads, ring rows, key_size], of unit length
    decays: Tensor  # [blocks, value_heads, ring rows], the logarithm of all decay since the write
    oldest: Tensor  # [blocks], the first accepted row
    counts: Tensor  # [blocks], of the accepted rows
    window: int  # A step that would take the count past this first writes the state.


class LayerState(NamedTuple):
    convolution: Tensor  # [blocks, channels, taps - 1 + most drafts], with any strides
    recurrent: Tensor  # [blocks, value_heads, value_size, key_size]
    blocks: Tensor  # [rows], 0 for padding
    # With speculation: the ring, and [rows], how many tokens of its last step each request kept.
    ring: Ring | None = None
    accepted: Tensor | None = None


def fp8_cache_scales(layer: Any) -> tuple[Tensor, Tensor] | None:
    """Those of one of vLLM's attention layers, if its cache is e4m3 with two scales in all."""
    if layer.kv_cache_dtype in ("fp8", "fp8_e4m3") and layer._k_scale.numel() == 1:
        return layer._k_scale, layer._v_scale
    return None


def cache_view(layer: Any) -> Tensor:
    """vLLM holds an FP8 cache as bytes."""
    return layer.kv_cache.view(torch.float8_e4m3fn) if fp8_cache_scales(layer) else layer.kv_cache


class DecodeBatch(NamedTuple):
    """Requests of `query_len` tokens each."""

    embeddings: Tensor  # [tokens, hidden_size]
    positions: Tensor  # [tokens], or [3, tokens] for M-RoPE
    seq_lens: Tensor  # [rows]
    query_len: int
    caches: Sequence[LayerCache]  # of the layers with attention
    # [rows, query_len], for trees. Bit j is set if the token sees its request's j-th query token.
    ancestors: Tensor | None = None
    # One for each Gated DeltaNet layer, if they have a `DeltaRule`.
    states: Sequence[LayerState] = ()


class FusedPass(ABC):
    """Runs a `FusedModel` on few tokens. It can be captured, and its results repeat."""

    @abstractmethod
    def __init__(self, model: FusedModel) -> None:
        """`model` must have no `unsupported_reason`."""

    @staticmethod
    @abstractmethod
    def unsupported_reason(model: FusedModel) -> str | None:
        """Why the kernels cannot take this model, if they cannot."""

    @staticmethod
    @abstractmethod
    def takes(rows: int, query_len: int) -> bool:
        """Whether the kernels can take a batch of this shape."""

    @abstractmethod
    def compile(self, batches: Iterable[DecodeBatch]) -> None:
        """Compile what these batches need, side by side, and run nothing."""

    @abstractmethod
    def __call__(self, batch: DecodeBatch) -> tuple[Tensor, list[Tensor]]:
        """Write the caches. Return the last hidden states, and the tapped ones."""
