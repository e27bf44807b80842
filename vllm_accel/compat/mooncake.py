"""Patches that fit vLLM's Mooncake connector to an NPU's memory and cache layout."""

from functools import cache
from typing import Any

_ALIGNMENT = 2 << 20


@cache
def register_aligned_memory() -> None:
    """Give the Ascend transport a region that starts and ends on a multiple of 2 MiB.

    vLLM registers the cache's whole allocation, wherever it lies. So that gets a margin on each
    side, and its aligned part is registered. This can go when a platform can ask for alignment.
    """
    import torch
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector
    from vllm.v1.worker import utils

    worker = mooncake_connector.MooncakeConnectorWorker
    regions = worker._memory_regions

    def allocate(raw_size: int, device: torch.device) -> torch.Tensor:
        memory = torch.zeros(raw_size + 2 * _ALIGNMENT, dtype=torch.int8, device=device)
        return memory.narrow(0, -memory.data_ptr() % _ALIGNMENT, raw_size)

    def aligned_regions(base_addrs: list[int], lengths: list[int]) -> Any:
        starts = [address + -address % _ALIGNMENT for address in base_addrs]
        ends = [address + length for address, length in zip(base_addrs, lengths, strict=True)]
        sizes = [end - end % _ALIGNMENT - start for start, end in zip(starts, ends, strict=True)]
        return regions(starts, sizes)

    utils._allocate_kv_cache_buffer = allocate
    worker._memory_regions = staticmethod(aligned_regions)


@cache
def refuse_to_split_heads() -> None:
    """Fail a transfer to a server with other tensor parallelism, unless all caches are latent.

    vLLM cuts a block between its KV heads, but here each token's row holds all heads. This can go
    when the connector cuts blocks by `slice_for_tp_transfer`.
    """
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake import mooncake_connector
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    def why_not(self: Any, remote_tp_size: int, local_regions: list[Any]) -> str | None:
        specs = (self._layer_specs[region.layer_name] for region in local_regions)
        if remote_tp_size == self.tp_size or all(isinstance(s, MLAAttentionSpec) for s in specs):
            return None
        return (
            "The NPU does not support unequal tensor parallelism between prefill and decode "
            f"({self.tp_size} and {remote_tp_size}). Give both servers one --tensor-parallel-size."
        )

    mooncake_connector.MooncakeConnectorWorker._validate_head_resharding_layout = why_not
