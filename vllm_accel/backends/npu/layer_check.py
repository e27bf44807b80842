"""Refuses a model by its layers, once they are built and before their weights load.

`refusals` has caught what a `config.json` shows. Attention and expert layers check their own
arguments.
"""

from collections.abc import Iterator

from torch import nn
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.mamba.abstract import MambaBase

from vllm_accel.backends.npu.latent.layer import NpuLatentAttention
from vllm_accel.backends.npu.refusals import HEAD_SIZES
from vllm_accel.backends.npu.routers import NpuRouter
from vllm_accel.errors import AccelError

# Matched by name, because OLMo's subclass of it has other kernels.
_DELTA_NET = "QwenGatedDeltaNetAttention"


def check_layers(model: nn.Module) -> None:
    first_layers: dict[str, str] = {}
    for name, layer in model.named_modules():
        for need in _unsupported_needs(layer):
            first_layers.setdefault(need, name)
    if first_layers:
        found = ", ".join(f"{need} in {name}" for need, name in first_layers.items())
        raise AccelError(
            f"The NPU does not support these layers ({found}). Try vllm-ascend for this model."
        )


def _unsupported_needs(layer: nn.Module) -> Iterator[str]:
    kind = next((c for c in type(layer).__mro__ if c.__module__.startswith("vllm.")), type(layer))
    if isinstance(layer, MambaBase) and kind.__name__ != _DELTA_NET:
        yield kind.__name__
    if isinstance(layer, FusedMoERouter) and not isinstance(layer, NpuRouter):
        yield kind.__name__
    if isinstance(layer, NpuLatentAttention):
        if layer.rotary_emb is None or layer.rotary_emb.is_neox_style:
            yield "latent attention without an interleaved rotary"
        if layer.mla_attn.non_causal_multi_token_decode:
            yield "two-way latent attention"
    elif any(isinstance(child, MLAAttention) for child in layer.children()):
        yield "a model's own latent attention"  # which would not write our cache
    if isinstance(layer, Attention):
        # Each of vLLM's subclasses masks in another way, which our metadata would ignore.
        if kind is not Attention:
            yield kind.__name__
        if layer.kv_sharing_target_layer_name is not None:
            yield "a shared KV cache"
        if layer.head_size not in HEAD_SIZES:
            yield f"head size {layer.head_size}"
        if layer.head_size_v != layer.head_size:
            yield "values and keys of different sizes"
