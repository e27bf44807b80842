"""Latent attention between a layer's projections. Importing this registers it."""

from typing import Any

import torch
import torch_npu
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_accel.backends.npu.latent.cache import LatentCache, PagedRows
from vllm_accel.backends.npu.refusals.latent import LATENT_SIZE, ROTARY_SIZE


@MultiHeadLatentAttentionWrapper.register_oot
class NpuLatentAttention(MultiHeadLatentAttentionWrapper):
    """One operator norms, rotates and writes the new rows, where vLLM's layer has three steps."""

    # The first two are set without a `q_lora_rank`, and the next three with one.
    q_proj: nn.Module
    kv_a_proj_with_mqa: nn.Module
    fused_qkv_a_proj: nn.Module
    q_a_layernorm: nn.Module
    q_b_proj: nn.Module
    kv_a_layernorm: RMSNorm
    rotary_emb: RotaryEmbedding  # `layer_check` refuses a layer without one

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        backend = self.mla_attn.get_attn_backend()
        self.rotary_keys = PagedRows(f"{self.prefix}.rotary_keys", ROTARY_SIZE, backend)

    def _cache(self) -> LatentCache | None:
        """None in the profiling run."""
        latents = self.mla_attn.kv_cache
        return LatentCache(latents.unsqueeze(2), self.rotary_keys.rows) if latents.numel() else None

    def forward(
        self,
        positions: Tensor,  # [T]
        hidden_states: Tensor,  # [T, hidden_size]
        llama_4_scaling: Tensor | None = None,
        skip_o_proj: bool = False,
    ) -> Tensor:
        if self.q_lora_rank is None:
            query, rows = self.q_proj(hidden_states)[0], self.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            widths = [self.q_lora_rank, LATENT_SIZE + ROTARY_SIZE]
            low_rank_query, rows = self.fused_qkv_a_proj(hidden_states)[0].split(widths, dim=1)
            low_rank_query = self.q_a_layernorm(low_rank_query)
            query = self.q_b_proj(low_rank_query)[0]
        query = query.view(len(query), self.num_heads, -1)
        if llama_4_scaling is not None:
            query = query * llama_4_scaling.to(query.dtype)
        query, rotary_query = query.split([self.qk_nope_head_dim, ROTARY_SIZE], dim=2)

        cos, sin = cos_sin_at(self.rotary_emb.cos_sin_cache, positions, query.dtype)
        # Both operators reorder a head's pairs into two halves, so their products are unchanged.
        rotated = torch_npu.npu_interleave_rope(rotary_query[:, :, None].contiguous(), cos, sin)
        cache, norm, slots = self._cache(), self.kv_a_layernorm, None
        if cache is not None:
            *_, slots = get_attention_context(self.mla_attn.layer_name)
        if cache is not None and slots is not None:
            cache.write(rows, norm.weight, norm.variance_epsilon, cos, sin, slots)
        index = ()
        # vLLM can have later draft steps reuse the first one's choice. Here each makes its own.
        if self.indexer is not None:
            index = self.indexer(hidden_states, low_rank_query, cos, sin, slots)

        output = query.new_empty(len(query), self.num_heads, self.v_head_dim)
        self._attend(query, rotated.squeeze(2), output, *index)
        output = output.flatten(1)
        if self.g_proj is not None:
            output = output * self.g_proj(hidden_states)[0].sigmoid()
        return output if skip_o_proj else self.o_proj(output)[0]

    @eager_break_during_capture
    def _attend(self, query: Tensor, rotary_query: Tensor, output: Tensor, *index: Tensor) -> None:
        """A piecewise graph runs this anew at each replay, with that step's metadata."""
        metadata, layer, *_ = get_attention_context(self.mla_attn.layer_name)
        impl: Any = layer.impl  # dense or sparse
        impl.attend(query, rotary_query, self._cache(), metadata, output, *index)


def cos_sin_at(table: Tensor, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's cosines and sines, [T, 1, 1, ROTARY_SIZE], from vLLM's table of their halves."""
    halves = table.index_select(0, positions).to(dtype).view(len(positions), 2, 1, 1, -1)
    cos, sin = halves.transpose(0, 1).repeat(1, 1, 1, 1, 2)
    return cos, sin
