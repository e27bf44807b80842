"""Which trees an engine drafts, or why it keeps chains."""

from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.config.options import MAX_TREE_NODES, MAX_VERIFIED_TOKENS, SpeculationOptions
from vllm_accel.round.matching import can_match
from vllm_accel.round.shape import RoundShape
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator

# The sizes among which `auto` chooses. With the root, each fills a power of two.
_AUTO_SIZES = (15, 31, 63)
# Beyond these the target's pass is bound by compute, where a tree costs more than it gains.
_AUTO_MAX_ROWS, _AUTO_MAX_TOKENS = 8, 256


def most_nodes(config: VllmConfig, backend: DeviceBackend) -> int:
    """The largest tree that was asked for, or 0 for chains."""
    options = SpeculationOptions.of(config)
    nodes = options.tree_nodes
    if nodes is None:
        nodes = MAX_TREE_NODES * (options.auto_depth and backend.capabilities.trees_by_default)
    return nodes if nodes > config.num_speculative_tokens else 0


def tree_shapes(config: VllmConfig, nodes: int, chains: list[RoundShape]) -> list[RoundShape]:
    """Trees have the full depth, and the row counts of the chains of that depth."""
    depth, auto = config.num_speculative_tokens, SpeculationOptions.of(config).auto_depth
    sizes = [*(size for size in _AUTO_SIZES if auto and depth < size < nodes), nodes]
    max_tokens = min(
        _AUTO_MAX_TOKENS if auto else MAX_VERIFIED_TOKENS,
        config.scheduler_config.max_num_batched_tokens,
    )
    shapes = [
        RoundShape(chain.rows, size + 1, depth)
        for chain in chains
        for size in sizes
        if chain.draft_depth == depth and (not auto or chain.rows <= _AUTO_MAX_ROWS)
    ]
    fitting = (shape for shape in shapes if shape.num_tokens <= max_tokens)
    return sorted(fitting, key=lambda shape: -shape.num_tokens)


def unsupported_reason(
    config: VllmConfig, cache: KVCacheConfig, drafter: AccelSpeculator, backend: DeviceBackend
) -> str | None:
    return next((why for why, holds in _checks(config, cache, drafter, backend) if holds), None)


def _checks(
    config: VllmConfig, cache: KVCacheConfig, drafter: AccelSpeculator, backend: DeviceBackend
) -> Iterator[tuple[str, bool]]:
    """A check may rely on those before it."""
    yield str(reason := drafter.no_trees_reason()), reason is not None
    unmasked = drafter.attention_layer_names() - drafter.tree_masked_layer_names()
    yield "recurrent layers", config.model_config.is_hybrid
    yield "this way of accepting drafts", not can_match(config)
    yield "LoRA", config.lora_config is not None
    yield "a KV connector", config.kv_transfer_config is not None
    yield "data parallelism", config.parallel_config.data_parallel_size > 1
    fused = config.compilation_config.pass_config.fuse_attn_quant
    yield "attention that quantises its output", bool(fused)
    layouts = set()
    for name in (name for group in cache.kv_cache_groups for name in group.layer_names):
        if name in unmasked:
            continue
        layer = config.compilation_config.static_forward_context[name]
        yield "latent attention", not isinstance(layer, Attention)
        yield (
            "attention that writes its own cache",
            layer.attn_backend.forward_includes_kv_cache_update,
        )
        yield str(reason := backend.tree_attention_unsupported_reason(layer)), reason is not None
        if name not in drafter.attention_layer_names():
            layouts.add((layer.kv_cache.shape[1:], layer.kv_cache.stride()))
    yield "attention layers of several sizes", len(layouts) != 1
