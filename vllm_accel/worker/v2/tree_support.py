"""Which trees an engine drafts, or why it keeps chains."""

from vllm_accel.backends.block_tables import tables_by_layer
from vllm_accel.config.gains import Gain
from vllm_accel.config.options import MAX_TREE_NODES, MAX_VERIFIED_TOKENS, SpeculationOptions
from vllm_accel.drafters.tree.attention import layers_named
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.drafters.tree.storage import TreeStorage
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.tree_verify import TreeVerifier
from vllm_accel.round.trees import Trees
from vllm_accel.scheduling.shape import DraftShape
from vllm_accel.scheduling.trees import can_pay
from vllm_accel.worker.v2.features import obstacle
from vllm_accel.worker.v2.runner_state import RunnerState

# The sizes among which `auto` chooses. With the root, each fills a power of two.
_AUTO_SIZES = (15, 31, 63)
# Beyond these the target's pass is bound by compute, where a tree costs more than it gains.
_AUTO_MAX_ROWS, _AUTO_MAX_TOKENS = 8, 256


def why_no_trees(runner: RunnerState) -> str | None:
    """Call it once the KV cache exists."""
    if not _most_nodes(runner):
        asked = SpeculationOptions.of(runner.vllm_config).tree_nodes
        return "not asked for" if asked is None else f"tree_nodes is {asked}"
    if feature := obstacle(runner, Gain.TREES):
        return f"not supported with {feature.name}"
    if not (shapes := planned_tree_shapes(runner)):
        return "no full graph has room for one"
    return _why_too_dear(runner, smallest=shapes[-1])


def _why_too_dear(runner: RunnerState, smallest: RoundShape) -> str | None:
    """Judged by the times of the fused pass's trial. Without those, `auto` tries trees live."""
    verdicts = runner.fused_target.verdicts
    timed = [verdicts.get((shape.rows, shape.verify_len)) for shape in (smallest.chain, smallest)]
    seconds = [each.fused_seconds if each.wins else each.stock_seconds for each in timed if each]
    asked = SpeculationOptions.of(runner.vllm_config).tree_nodes is not None
    if asked or len(seconds) < len(timed) or can_pay(*seconds):
        return None
    return (
        f"they would not pay: the target's pass takes {seconds[0] * 1000:.1f} ms for a chain and "
        f'{seconds[1] * 1000:.1f} ms for a tree. "tree_nodes" asks for them all the same'
    )


def build_trees(runner: RunnerState) -> Trees | None:
    speculator, states = runner.accel_speculator, runner.req_states
    if speculator is None or why_no_trees(runner):
        return None
    shapes = planned_tree_shapes(runner)
    max_tokens = max(shape.num_tokens for shape in shapes)
    storage = TreeStorage(states.max_num_reqs, max_tokens, runner.device)
    pool = NodePool(
        storage,
        rows=max(shape.rows for shape in shapes),
        depth=shapes[0].drafts.depth,
        max_nodes=max(shape.drafts.nodes for shape in shapes),
    )
    drafter, draft_layers = speculator.tree_drafter(pool), speculator.attention_layer_names()
    layers = [
        (layer, index)
        for index, group in enumerate(runner.kv_cache_config.kv_cache_groups)
        for layer in layers_named(runner.vllm_config, set(group.layer_names) - draft_layers)
    ]
    return Trees(
        shapes=shapes,
        storage=storage,
        drafter=drafter,
        verifier=TreeVerifier(storage, layers, states.draft_tokens, drafter.num_from_drafter),
        successors=runner.lookup.successors if runner.lookup else None,
        target_layers=[layer for layer, _ in layers],
        block_tables=tables_by_layer(runner.attn_groups, runner.block_tables),
        seq_lens=runner.input_buffers.seq_lens,
        backend=runner.context.backend,
    )


def _most_nodes(runner: RunnerState) -> int:
    """The largest tree that was asked for, or 0 for chains."""
    options = SpeculationOptions.of(runner.vllm_config)
    nodes = options.tree_nodes
    if nodes is None:
        by_default = options.auto_depth and runner.context.backend.capabilities.trees_by_default
        nodes = MAX_TREE_NODES if by_default else 0
    return nodes if nodes > runner.num_speculative_steps else 0


def planned_tree_shapes(runner: RunnerState) -> list[RoundShape]:
    """Trees have the full depth, and the row counts of the chains of that depth."""
    config, nodes = runner.vllm_config, _most_nodes(runner)
    depth, auto = config.num_speculative_tokens, SpeculationOptions.of(config).auto_depth
    sizes = [size for size in _AUTO_SIZES if auto and depth < size < nodes] + [nodes]
    max_tokens = min(
        _AUTO_MAX_TOKENS if auto else MAX_VERIFIED_TOKENS,
        config.scheduler_config.max_num_batched_tokens,
    )
    shapes = [
        RoundShape(chain.rows, DraftShape(depth, size))
        for chain in runner.cudagraph_manager.shapes()
        for size in sizes
        if chain.drafts == DraftShape.chain(depth)
        if not auto or chain.rows <= _AUTO_MAX_ROWS
    ]
    fitting = (shape for shape in shapes if shape.num_tokens <= max_tokens)
    return sorted(fitting, key=lambda shape: -shape.num_tokens)
