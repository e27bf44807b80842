"""Tree attention for the layers of vLLM's FlashAttention and Triton backends."""

from typing import TYPE_CHECKING, cast

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType

from vllm_accel.backends.base import TreeMask
from vllm_accel.backends.cuda.attention import decode_attention

if TYPE_CHECKING:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl
    from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl


def unsupported_reason(layer: Attention) -> str | None:
    if (backend := layer.attn_backend.get_name()) not in ("FLASH_ATTN", "TRITON_ATTN"):
        return f"attention backend {backend}"
    impl = cast("FlashAttentionImpl | TritonAttentionImpl", layer.impl)
    features = {
        "a KV cache that is not 16-bit": layer.kv_cache.dtype not in (torch.bfloat16, torch.half),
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
    decode_attention(
        *(query, layer.kv_cache, block_table, mask.seq_lens, mask.query_len, layer.impl.scale),
        window=layer.sliding_window,
        ancestors=mask.ancestors,
        out=output,
    )
