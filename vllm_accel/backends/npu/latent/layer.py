"""Latent attention between a layer's projections. Importing this registers it."""

from typing import TYPE_CHECKING, cast

import torch
import torch_npu
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_accel.backends.npu.latent.cache import LatentCache
from vllm_accel.backends.npu.refusals.latent import HEAD_SIZE, LATENT_SIZE, ROTARY_SIZE

if TYPE_CHECKING:
    from vllm_accel.backends.npu.latent.backend import LatentAttentionImpl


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
            query, rows = self.fused_qkv_a_proj(hidden_states)[0].split(widths, dim=1)
            query = self.q_b_proj(self.q_a_layernorm(query))[0]
        query = query.view(len(query), self.num_heads, -1)
        if llama_4_scaling is not None:
            query = query * llama_4_scaling.to(query.dtype)
        query, rotary_query = query.split([HEAD_SIZE, ROTARY_SIZE], dim=2)

        cos, sin = cos_sin_at(self.rotary_emb.cos_sin_cache, positions, query.dtype)
        # Both operators reorder a head's pairs into two halves, so their products are unchanged.
        rotated = torch_npu.npu_interleave_rope(rotary_query[:, :, None].contiguous(), cos, sin)
        name, norm = self.mla_attn.layer_name, self.kv_a_layernorm
        _, _, kv_cache, slots = get_attention_context(name)
        if slots is not None and kv_cache.numel():  # The profiling run has no cache.
            cache = LatentCache.of(kv_cache)
            cache.write(rows, norm.weight, norm.variance_epsilon, cos, sin, slots)

        output = query.new_empty(query.shape)
        _attend(query, rotated.squeeze(2), output, name)
        output = output.flatten(1)
        if self.g_proj is not None:
            output = output * self.g_proj(hidden_states)[0].sigmoid()
        return output if skip_o_proj else self.o_proj(output)[0]


def cos_sin_at(table: Tensor, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's cosines and sines, [T, 1, 1, ROTARY_SIZE], from vLLM's table of their halves."""
    halves = table.index_select(0, positions).to(dtype).view(len(positions), 2, 1, 1, -1)
    cos, sin = halves.transpose(0, 1).repeat(1, 1, 1, 1, 2)
    return cos, sin


@eager_break_during_capture
def _attend(query: Tensor, rotary_query: Tensor, output: Tensor, layer_name: str) -> None:
    """A piecewise graph runs this anew at each replay, with that step's metadata."""
    metadata, layer, kv_cache, _ = get_attention_context(layer_name)
    cast("LatentAttentionImpl", layer.impl).attend(query, rotary_query, kv_cache, metadata, output)
