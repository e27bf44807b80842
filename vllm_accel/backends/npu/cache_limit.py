"""How large a KV cache attention can address."""

from typing import Any

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.core.kv_cache_config_builder import get_kv_cache_config_builder
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups_from_builder
from vllm.v1.kv_cache_interface import AttentionSpec

# The operator indexes a layer's keys, and its values, with 32 bits.
MAX_ELEMENTS = 2**31 - 1


def max_blocks(spec: AttentionSpec, config: VllmConfig) -> int:
    """In the scheduler's blocks, even if `spec` describes the smaller ones of the operator."""
    tokens: int = max(spec.block_size, config.cache_config.block_size)
    # A hybrid's keys span its values too; see `PagedCache`.
    spread = 2 if config.model_config.is_hybrid else 1
    return MAX_ELEMENTS // int(spread * tokens * spec.num_kv_heads * spec.head_size)


def max_bytes(config: VllmConfig, layers: dict[str, Any]) -> int:
    """`layers` is what the runner's `get_kv_cache_layer_configs` returns."""
    with set_current_vllm_config(config):
        planner = get_kv_cache_config_builder(config)
        groups = get_kv_cache_groups_from_builder(planner, config, layers)
        specs = (spec for group in groups for spec in group.kv_cache_specs.values())
        blocks = min(max_blocks(spec, config) for spec in specs if isinstance(spec, AttentionSpec))
        # All layers are views of one allocation.
        tensor, *_ = planner.get_kv_cache_config_from_groups(
            config, groups, blocks
        ).kv_cache_tensors
    return int(tensor.size)
