"""Moves queries into the latent space and results out of it, so that the cache is read as it is."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.math_utils import next_power_of_2
from vllm.v1.attention.backend import AttentionLayer, MLAAttentionImpl

from vllm_accel.backends.npu.refusals.latent import HEAD_SIZE, LATENT_SIZE
from vllm_accel.errors import AccelError


class ProjectingImpl(MLAAttentionImpl[Any]):
    """What dense and sparse latent attention share."""

    def __init__(
        self,
        num_heads: int,
        scale: float,
        kv_b_proj: ColumnParallelLinear,
        qk_nope_head_dim: int = HEAD_SIZE,
        v_head_dim: int = HEAD_SIZE,
        **_: object,
    ) -> None:
        """The other arguments have the only values that the refusals let through."""
        self.num_heads, self.scale, self.kv_b_proj = num_heads, scale, kv_b_proj
        self.key_size, self.value_size = qk_nope_head_dim, v_head_dim
        self.padded_heads = next_power_of_2(num_heads)  # the operators take no other counts
        # Contiguous copies of the two halves of `kv_b_proj`. vLLM's are strided views.
        self.query_up = torch.empty(0)  # [num_heads, key_size, LATENT_SIZE]
        self.value_up = torch.empty(0)  # [num_heads, LATENT_SIZE, value_size]

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        input_scale = getattr(self.kv_b_proj, "input_scale", None)
        if input_scale is not None and input_scale.numel():
            # vLLM recovers a quantised weight by multiplying an identity matrix with it.
            raise AccelError(
                "Latent attention takes the weight of kv_b_proj apart, which a static input scale "
                "would spoil. Use a checkpoint that leaves that layer unquantised or dynamic."
            )
        keys, values = split_kv_b_proj(
            self.kv_b_proj, act_dtype, LATENT_SIZE, self.num_heads, self.key_size, self.value_size
        )
        query_up, value_up = keys.detach().permute(1, 2, 0), values.detach().transpose(0, 1)
        if self.query_up.numel():  # Graphs hold the addresses.
            self.query_up.copy_(query_up)
            self.value_up.copy_(value_up)
        else:
            self.query_up, self.value_up = query_up.contiguous(), value_up.contiguous()

    def to_latent(self, query: Tensor, rotary_query: Tensor) -> tuple[Tensor, Tensor]:
        """Contiguous [T, padded_heads, LATENT_SIZE] and [T, padded_heads, ROTARY_SIZE]."""
        query = torch.bmm(query.transpose(0, 1), self.query_up).transpose(0, 1)
        if spare := self.padded_heads - self.num_heads:
            query = functional.pad(query, (0, 0, 0, spare))
            rotary_query = functional.pad(rotary_query, (0, 0, 0, spare))
        return query.contiguous(), rotary_query.contiguous()

    def reserve_latents(self, query: Tensor) -> None:
        """The profiling run must see the queries, their copy and the results in that space."""
        query.new_empty(3, len(query), self.padded_heads, LATENT_SIZE)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: AttentionLayer,
    ) -> NoReturn:
        raise NotImplementedError("`NpuLatentAttention` does not go through vLLM's layer.")
