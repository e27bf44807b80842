"""The indexer of sparse attention, in 16 bits. vLLM's own quantises to FP8."""

from typing import Any

import torch
import torch_npu
from torch import Tensor, nn
from vllm.config import CacheConfig, VllmConfig
from vllm.model_executor.layers.layernorm import LayerNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import QuantizationConfig

from vllm_accel.backends.npu.latent.cache import PagedRows
from vllm_accel.backends.npu.latent.sparse import SparseAttentionBackend
from vllm_accel.backends.npu.refusals.latent import INDEX_SIZE, ROTARY_SIZE


class NpuIndexer(nn.Module):
    """Takes the place of vLLM's `Indexer`, and has its arguments and a checkpoint's names."""

    def __init__(
        self,
        vllm_config: VllmConfig,
        config: Any,
        hidden_size: int,
        q_lora_rank: int,
        quant_config: QuantizationConfig | None,
        cache_config: CacheConfig | None,
        topk_indices_buffer: Tensor | None,
        prefix: str = "",
        is_inplace_rope: bool = False,
    ) -> None:
        super().__init__()

        def linear(name: str, inputs: int, outputs: int) -> ReplicatedLinear:
            return ReplicatedLinear(
                inputs, outputs, bias=False, quant_config=quant_config, prefix=f"{prefix}.{name}"
            )

        self.topk_tokens: int = config.index_topk
        self.wq_b = linear("wq_b", q_lora_rank, config.index_n_heads * INDEX_SIZE)
        self.wk = linear("wk", hidden_size, INDEX_SIZE)
        self.weights_proj = linear("weights_proj", hidden_size, config.index_n_heads)
        self.k_norm = LayerNorm(INDEX_SIZE, eps=1e-6, dtype=torch.float32)
        self.k_cache = PagedRows(f"{prefix}.k_cache", INDEX_SIZE, SparseAttentionBackend)
        self._interleaved = getattr(config, "indexer_rope_interleave", False)

    def forward(
        self,
        hidden_states: Tensor,  # [T, hidden_size]
        low_rank_query: Tensor,  # [T, q_lora_rank]
        cos: Tensor,  # [T, 1, 1, ROTARY_SIZE]
        sin: Tensor,
        slots: Tensor | None,  # None in the profiling run
    ) -> tuple[Tensor, Tensor]:
        """Caches the keys. Returns the queries [T, heads, INDEX_SIZE] and weights [T, heads].

        The model also scales the weights by a constant, which changes no choice.
        """
        query = self.wq_b(low_rank_query)[0].view(len(hidden_states), -1, INDEX_SIZE)
        key = self.k_norm(self.wk(hidden_states)[0])
        # The key is rotated as one more head.
        turned, rest = torch.cat([query, key[:, None]], 1).split(
            [ROTARY_SIZE, INDEX_SIZE - ROTARY_SIZE], dim=2
        )
        rotate = torch_npu.npu_interleave_rope if self._interleaved else torch_npu.npu_rotary_mul
        heads = torch.cat([rotate(turned[:, :, None].contiguous(), cos, sin).squeeze(2), rest], 2)
        if slots is not None:
            write_index_keys(self.k_cache.rows, heads[:, -1:], slots)
        return heads[:, :-1].contiguous(), self.weights_proj(hidden_states)[0]


def write_index_keys(cache: Tensor, keys: Tensor, slots: Tensor) -> None:
    """`keys` is [T, 1, INDEX_SIZE]. The operator wants values too, and skips a pad token's -1."""
    num_tokens = min(len(keys), len(slots))
    keys = keys[:num_tokens].contiguous()
    torch_npu.npu_scatter_pa_kv_cache(
        keys, keys, cache, cache, slots[:num_tokens], cache_mode="Norm"
    )
