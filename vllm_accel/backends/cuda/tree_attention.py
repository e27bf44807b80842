"""Tree attention for the layers of vLLM's FlashAttention, FlashInfer and Triton backends."""

from typing import TYPE_CHECKING, cast

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType

from vllm_accel.backends.base import TreeMask
from vllm_accel.backends.cuda.attention import decode_attention
from vllm_accel.backends.fused_pass import ATTENTION_BACKENDS, cache_view, fp8_cache_scales

if TYPE_CHECKING:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl


def unsupported_reason(layer: Attention) -> str | None:
    if (backend := layer.attn_backend.get_name()) not in ATTENTION_BACKENDS:
        return f"attention backend {backend}"
    impl = cast("FlashAttentionImpl | TritonAttentionImpl", layer.impl)
    is_16_bit = layer.kv_cache.dtype in (torch.bfloat16, torch.half)
    features = {
        f"a KV cache of {layer.kv_cache_dtype}": not (is_16_bit or fp8_cache_scales(layer)),
        "heads of this size": impl.head_size > 256 or layer.head_size_v != impl.head_size,
        "ALiBi": impl.alibi_slopes is not None,
        "a soft cap on attention's logits": bool(impl.logits_soft_cap),
        "attention sinks": impl.sinks is not None,
        "attention that is not causal": layer.attn_type != AttentionType.DECODER,
        f"{type(layer).__name__} layers": type(layer) is not Attention,
    }
    return next((name for name, holds in features.items() if holds), None)


def attend(
    mask: TreeMask,
    layer: Attention,
    query: torch.Tensor,
    block_table: torch.Tensor,
    output: torch.Tensor,
) -> None:
    if query.dtype != output.dtype:  # vLLM rounds it to FP8 beside an FP8 cache.
        query = query.to(output.dtype) * cast(torch.Tensor, layer._q_scale).to(output.dtype)
    decode_attention(
        query,
        cache_view(layer),
        block_table,
        mask.seq_lens,
        mask.query_len,
        layer.impl.scale,
        cache_scales=fp8_cache_scales(layer),
        window=layer.sliding_window,
        ancestors=mask.ancestors,
        out=output,
    )
