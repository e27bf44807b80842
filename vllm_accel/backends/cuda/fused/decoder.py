"""Strings the kernels together."""

from collections.abc import Iterable

import torch

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.attention import MAX_QUERY_LEN, decode_attention
from vllm_accel.backends.cuda.fused import delta_net, tiles
from vllm_accel.backends.cuda.fused.experts import apply_experts
from vllm_accel.backends.cuda.fused.matmul import Activations, gate_up, matmul, split_matmul
from vllm_accel.backends.cuda.fused.qkv import project_qkv
from vllm_accel.backends.cuda.fused.residual import add_and_norm, add_matmul
from vllm_accel.backends.cuda.fused.routing import add_and_route
from vllm_accel.backends.cuda.launching import compile_only, only_compiling
from vllm_accel.backends.cuda.rounding import Rounded
from vllm_accel.backends.fused_pass import (
    FP8_GROUP,
    Attention,
    DecodeBatch,
    DeltaNet,
    Experts,
    Fp8,
    FusedLayer,
    FusedModel,
    FusedPass,
    LayerCache,
    LayerState,
    Linear,
    Norm,
)

MAX_HEAD_SIZE = 256


class FusedDecoder(FusedPass):
    def __init__(self, model: FusedModel) -> None:
        self._model = model

    @staticmethod
    def unsupported_reason(model: FusedModel) -> str | None:
        dtype = model.final_norm.weight.dtype
        capability = hardware.describe(model.final_norm.weight.device).capability
        linears = [linear for layer in model.layers for linear in layer.linears()]
        attentions = [layer.mixer for layer in model.layers if isinstance(layer.mixer, Attention)]
        has_fp8 = any(each.fp8 for each in linears) or any(each.cache_scales for each in attentions)
        has_experts = any(isinstance(layer.ffn, Experts) for layer in model.layers)
        if capability < 80:
            return "the GPU is older than Ampere"
        if has_fp8 and capability < 89:
            return "the GPU has no FP8 instructions"
        if dtype not in (torch.float16, torch.bfloat16):
            return f"{dtype} is not a 16-bit type"
        if has_experts and dtype != torch.bfloat16:
            return f"its experts compute in {dtype}, not bfloat16"
        if not all(_is_addressable(linear) for linear in linears):
            return "its weights are padded, or too large"
        if any(attention.head_size > MAX_HEAD_SIZE for attention in attentions):
            return f"its heads are larger than {MAX_HEAD_SIZE}"
        return None

    @staticmethod
    def takes(rows: int, query_len: int) -> bool:
        return query_len <= MAX_QUERY_LEN and rows * query_len <= tiles.MAX_TOKENS

    def compile(self, batches: Iterable[DecodeBatch]) -> None:
        # Layers repeat after four at most. Any kernel that these lack compiles at its first launch.
        layers = self._model.layers
        sample = FusedDecoder(self._model._replace(layers=[*layers[:4], layers[-1]]))
        with compile_only():
            for batch in batches:
                caches, states = [batch.caches[0]] * 5, [*batch.states[:1]] * 5
                sample(batch._replace(caches=caches, states=states))

    def __call__(self, batch: DecodeBatch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        model, caches, states = self._model, iter(batch.caches), iter(batch.states)
        next_norms = [_entry(layer) for layer in model.layers[1:]] + [(model.final_norm, None)]
        residual, x = add_and_norm(batch.embeddings, None, *_entry(model.layers[0]))
        tapped = [residual] if 0 in model.taps else []
        for done, (layer, next_norm) in enumerate(zip(model.layers, next_norms, strict=True), 1):
            if isinstance(layer.mixer, Attention):
                x = _attend(x, layer.mixer, next(caches), batch)
            else:
                x = _recur(x, layer.mixer, next(states, None), batch.query_len)
            residual, x = _feed_forward(residual, x, layer, batch, *next_norm)
            if done in model.taps:
                tapped.append(residual)
        if x.squares is not None and len(x.squares):
            _, x = add_and_norm(residual, None, model.final_norm)
        return x.values, tapped


def _is_addressable(linear: Linear) -> bool:
    outputs, inputs = linear.weight.shape[-2:]
    return linear.weight.is_contiguous() and outputs * inputs < 2**31


def _entry(layer: FusedLayer) -> tuple[Norm, Fp8 | None]:
    """A layer's first norm, and how its first matmul wants that rounded."""
    first = layer.mixer.qkv if isinstance(layer.mixer, Attention) else layer.mixer.qkvz
    return layer.mixer_norm, first.fp8


def _tile(x: Activations, linear: Linear, may_split: bool = True) -> tiles.Tile:
    return tiles.choose_tile(len(x.values), linear, hardware.describe(x.values.device), may_split)


def _attend(x: Activations, block: Attention, cache: LayerCache, batch: DecodeBatch) -> Activations:
    """The input of the output projection."""
    query, gates = project_qkv(x, block, cache, batch.positions, _tile(x, block.qkv))
    fp8, rounded = block.output.fp8, None
    if fp8 and fp8.grouped and block.head_size % FP8_GROUP == 0:
        rounded = Rounded.empty(len(query), block.output.weight.shape[1], fp8, query.device)
    attended = decode_attention(
        query,
        cache.kv_cache,
        cache.block_table,
        batch.seq_lens,
        batch.query_len,
        block.scale,
        window=block.window,
        ancestors=batch.ancestors,
        cache_scales=block.cache_scales,
        gates=gates,
        rounded=rounded,
        dependent=hardware.describe(query.device).dependent_launch,
    )
    return Activations(attended.flatten(1), rounded=rounded)


def _recur(
    x: Activations, block: DeltaNet, state: LayerState | None, query_len: int
) -> Activations:
    """The input of the output projection."""
    qkvz = matmul(x, block.qkvz, _tile(x, block.qkvz, may_split=False)._replace(early=True))
    # The narrow matmul runs beside the wide one, unless it must first round its input.
    ba_tile = _tile(x, block.ba, may_split=False)
    ba = matmul(x._replace(rounded=None), block.ba, ba_tile, beside=block.ba.fp8 is None)
    if state and block.rule:
        return delta_net.step(qkvz, ba, block.rule, state, query_len, block.output.fp8)
    if only_compiling():
        return Activations(qkvz.new_empty(len(qkvz), block.output.weight.shape[1]))
    return Activations(block.recur(qkvz, ba))


def _feed_forward(
    residual: torch.Tensor,
    mixed: Activations,
    layer: FusedLayer,
    batch: DecodeBatch,
    next_norm: Norm,
    next_fp8: Fp8 | None,
) -> tuple[torch.Tensor, Activations]:
    """From the mixer's output projection to the first norm of the next layer."""
    output, block = layer.mixer.output, layer.ffn
    if isinstance(block, Experts):
        splits = split_matmul(mixed, output, _tile(mixed, output))
        slots = batch.caches[0].slot_mapping
        residual, x, choices = add_and_route(residual, splits, layer.ffn_norm, block, slots)
        splits = apply_experts(x, block, choices, _tile(x, block.gate_up), _tile(x, block.down))
        return add_and_norm(residual, splits, next_norm, next_fp8)
    residual, x = _add(residual, mixed, output, layer.ffn_norm, block.gate_up.fp8)
    gated = Activations(gate_up(x, block.gate_up, _tile(x, block.gate_up, may_split=False)))
    return _add(residual, gated, block.down, next_norm, next_fp8)


def _add(
    residual: torch.Tensor, x: Activations, linear: Linear, norm: Norm, fp8: Fp8 | None
) -> tuple[torch.Tensor, Activations]:
    """`residual + linear(x)`, and its norm for a matmul that rounds as `fp8` says."""
    tile = _tile(x, linear)
    if tile.splits == 1 and fp8 is None and residual.dtype == torch.bfloat16:
        return add_matmul(residual, x, linear, norm, tile)
    # With tensor parallelism, an all-reduce would go between these two.
    return add_and_norm(residual, split_matmul(x, linear, tile), norm, fp8)
