"""A layer's latent cache, and the operator that writes it."""

from typing import NamedTuple

import torch
import torch_npu
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig, MLAAttentionSpec


class PagedRows(nn.Module, AttentionLayerBase):
    """A further cache of an attention layer, with one row for each token.

    The operators need each kind of row in a tensor of its own. To vLLM each is a layer, so
    whatever copies a block, as a connector does, finds all of its bytes. Layers of full attention
    form one cache group, and so these have their attention's block table and slots.
    """

    def __init__(self, name: str, width: int, backend: type[AttentionBackend]) -> None:
        super().__init__()
        self._width, self._backend, self._dtype = width, backend, torch.get_default_dtype()
        self.kv_cache = torch.tensor([])
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    @property
    def rows(self) -> Tensor:
        """[num_blocks, block_size, 1, width]."""
        return self.kv_cache.squeeze(1).unsqueeze(2)

    def get_attn_backend(self) -> type[AttentionBackend]:
        return self._backend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self._width,
            dtype=self._dtype,
        )
        return FullAttentionManager.layer_config(spec)


class LatentCache(NamedTuple):
    latents: Tensor  # [num_blocks, block_size, 1, LATENT_SIZE]
    rotary_keys: Tensor  # [num_blocks, block_size, 1, ROTARY_SIZE]

    def write(
        self,
        rows: Tensor,  # [T, LATENT_SIZE + ROTARY_SIZE], before the norm and the rotation
        norm_weight: Tensor,
        epsilon: float,
        cos: Tensor,  # [T, 1, 1, ROTARY_SIZE]
        sin: Tensor,
        slots: Tensor,  # [T] or shorter. The operator skips a pad token's -1.
    ) -> None:
        tokens = slice(min(len(rows), len(slots)))
        torch_npu.npu_kv_rmsnorm_rope_cache(
            rows[tokens, None, None].contiguous(),
            norm_weight,
            cos[tokens],
            sin[tokens],
            slots[tokens],
            self.rotary_keys,
            self.latents,
            epsilon=epsilon,
            cache_mode="PA",
        )

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """[len(slots), LATENT_SIZE] and [len(slots), ROTARY_SIZE]."""
        latents, rotary_keys = (part.flatten(0, 2).index_select(0, slots) for part in self)
        return latents, rotary_keys
