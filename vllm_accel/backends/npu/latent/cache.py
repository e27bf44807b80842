"""A layer's latent cache, and the operator that writes it."""

from typing import NamedTuple

import torch_npu
from torch import Tensor

from vllm_accel.backends.npu.refusals.latent import LATENT_SIZE, ROTARY_SIZE


class LatentCache(NamedTuple):
    """The operators need the two parts of vLLM's rows as two contiguous tensors.

    So the layer's memory holds all latents, and then all rotary keys. A block is then no longer
    one page of vLLM's, which matters only where pages are shared or copied: with several cache
    groups. Those are refused.
    """

    latents: Tensor  # [num_blocks, block_size, 1, LATENT_SIZE]
    rotary_keys: Tensor  # [num_blocks, block_size, 1, ROTARY_SIZE]

    @classmethod
    def of(cls, kv_cache: Tensor) -> "LatentCache":
        """`kv_cache` is [num_blocks, block_size, LATENT_SIZE + ROTARY_SIZE]."""
        blocks, size, _ = kv_cache.shape
        parts = kv_cache.view(-1).split([blocks * size * LATENT_SIZE, blocks * size * ROTARY_SIZE])
        return cls(*(part.view(blocks, size, 1, -1) for part in parts))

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
