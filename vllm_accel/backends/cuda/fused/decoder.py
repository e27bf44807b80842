"""Strings the kernels together."""

from collections.abc import Iterable

import torch

from vllm_accel.backends.cuda import hardware
from vllm_accel.backends.cuda.attention import MAX_QUERY_LEN, decode_attention
from vllm_accel.backends.cuda.fused import tiles
from vllm_accel.backends.cuda.fused.gate_up import gate_up
from vllm_accel.backends.cuda.fused.qkv import project_qkv
from vllm_accel.backends.cuda.fused.residual import add_and_norm, add_matmul
from vllm_accel.backends.cuda.launching import compile_only
from vllm_accel.backends.fused_pass import DecodeBatch, DenseModel, FusedPass, Linear

MAX_HEAD_SIZE = 256


class FusedDecoder(FusedPass):
    def __init__(self, model: DenseModel) -> None:
        self._model = model

    @staticmethod
    def unsupported_reason(model: DenseModel) -> str | None:
        layer, dtype = model.layers[0], model.final_norm.dtype
        weights = [each.weight for each in (layer.qkv, layer.output, layer.gate_up, layer.down)]
        if hardware.describe(model.final_norm.device).capability < 80:
            return "the GPU is older than Ampere"
        if dtype not in (torch.float16, torch.bfloat16):
            return f"{dtype} is not a 16-bit type"
        if not all(each.is_contiguous() and each.numel() < 2**31 for each in weights):
            return "its weights are padded, or too large"
        if model.rotations.shape[1] > MAX_HEAD_SIZE:
            return f"its heads are larger than {MAX_HEAD_SIZE}"
        return None

    @staticmethod
    def takes(rows: int, query_len: int) -> bool:
        return query_len <= MAX_QUERY_LEN and rows * query_len <= tiles.MAX_TOKENS

    def compile(self, batches: Iterable[DecodeBatch]) -> None:
        # Layers differ in nothing that a kernel is compiled for, but their window.
        kinds = {layer.window: layer for layer in self._model.layers}
        sample = FusedDecoder(self._model._replace(layers=list(kinds.values())))
        with compile_only():
            for batch in batches:
                sample(batch._replace(caches=batch.caches[: len(kinds)]))

    def __call__(self, batch: DecodeBatch) -> tuple[torch.Tensor, list[torch.Tensor]]:
        model, residual, eps = self._model, batch.embeddings, self._model.eps
        gpu = hardware.describe(residual.device)

        def tile(linear: Linear, may_split: bool = True) -> tiles.Tile:
            outputs, inputs = linear.weight.shape
            return tiles.choose_tile(len(batch.positions), outputs, inputs, gpu, may_split)

        norms = [*(layer.attention_norm for layer in model.layers), model.final_norm]
        tapped = [residual] if 0 in model.taps else []
        _, x = add_and_norm(residual, None, norms[0], eps)
        for done, (layer, cache) in enumerate(zip(model.layers, batch.caches, strict=True), 1):
            query = project_qkv(x, layer, cache, batch.positions, model.rotations, tile(layer.qkv))
            attended = decode_attention(
                query,
                cache.kv_cache,
                cache.block_table,
                batch.seq_lens,
                batch.query_len,
                layer.scale,
                window=layer.window,
                ancestors=batch.ancestors,
                dependent=gpu.dependent_launch,
            ).flatten(1)
            residual, x = add_matmul(
                residual, attended, layer.output, layer.mlp_norm, eps, tile(layer.output)
            )
            gated = gate_up(x, layer.gate_up, tile(layer.gate_up, may_split=False))
            residual, x = add_matmul(
                residual, gated, layer.down, norms[done], eps, tile(layer.down)
            )
            if done in model.taps:
                tapped.append(residual)
        if len(x.squares):
            _, x = add_and_norm(residual, None, model.final_norm, eps)
        return x.values, tapped
