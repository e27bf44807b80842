"""An engine's parts for draft trees."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.backends.base import DeviceBackend, TreeMask
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.tree.attention import attending_by, layers_named
from vllm_accel.drafters.tree.drafter import EagleTreeDrafter
from vllm_accel.drafters.tree.one_pass import BlockTreeDrafter, LookupTreeDrafter
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.drafters.tree.storage import TreeStorage
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.tree_verify import TreeVerifier
from vllm_accel.worker.v2 import tree_support as support
from vllm_accel.worker.v2.spec_decode.block.speculator import AccelDFlashSpeculator
from vllm_accel.worker.v2.spec_decode.lookup import LookupSpeculator
from vllm_accel.worker.v2.spec_decode.speculator import (
    AccelEagleSpeculator,
    AccelMTPSpeculator,
)


class TreeDrafter(Protocol):
    def draft(self, verified: VerifiedBatch, shape: RoundShape) -> torch.Tensor:
        """Store each request's tree. Returns its chain [rows, k], for a step that takes no tree."""


# By exact type: DSpark is a subclass of DFlash, but each of its drafts depends on the one before.
_TREE_DRAFTERS: dict[type, Callable[[Any, NodePool], TreeDrafter]] = {
    AccelEagleSpeculator: EagleTreeDrafter,
    AccelMTPSpeculator: EagleTreeDrafter,
    AccelDFlashSpeculator: BlockTreeDrafter,
    LookupSpeculator: LookupTreeDrafter,
}


def build_trees(
    runner: GPUModelRunner, chains: list[RoundShape], backend: DeviceBackend
) -> "Trees | str":
    """The parts, or why this engine keeps chains. Call it once the KV cache exists."""
    config = runner.vllm_config
    asked, nodes = SpeculationOptions.of(config).tree_nodes, support.most_nodes(config, backend)
    if not nodes:
        return "not asked for" if asked is None else f"tree_nodes is {asked}"
    shapes = support.tree_shapes(config, nodes, chains)
    feature: str | None = "this kind of drafter"
    if (drafter := runner.speculator) is not None and type(drafter) in _TREE_DRAFTERS:
        feature = support.unsupported_reason(config, runner.kv_cache_config, drafter, backend)
    if feature is None and shapes:
        return Trees(runner, shapes, backend)
    reason = f"not supported with {feature}" if feature else "no full graph has room for one"
    if asked:
        note_downgrade(
            f"no draft trees: {reason}", 'Remove "tree_nodes" from --speculative-config.'
        )
    return reason


class Trees:
    """Implements `TargetTrees`."""

    def __init__(
        self, runner: GPUModelRunner, shapes: list[RoundShape], backend: DeviceBackend
    ) -> None:
        self.shapes, self._backend = shapes, backend
        self._seq_lens = runner.input_buffers.seq_lens
        speculator, states = runner.speculator, runner.req_states
        assert speculator is not None
        tokens = max(shape.num_tokens for shape in shapes)
        self.storage = TreeStorage(states.max_num_reqs, tokens, runner.device)
        self.drafter = _TREE_DRAFTERS[type(speculator)](speculator, NodePool(self.storage, shapes))
        drafters = speculator.attention_layer_names()
        layers = [
            (layer, index)
            for index, group in enumerate(runner.kv_cache_config.kv_cache_groups)
            for layer in layers_named(runner.vllm_config, set(group.layer_names) - drafters)
        ]
        self._layers = [layer for layer, _ in layers]
        two_sources = speculator.lookup and not isinstance(speculator, LookupSpeculator)
        from_drafter = speculator.lookup.num_from_drafter() if two_sources else None
        self.verifier = TreeVerifier(self.storage, layers, states.draft_tokens, from_drafter)

    def __str__(self) -> str:
        sizes = "/".join(map(str, sorted({shape.num_drafts for shape in self.shapes})))
        return f"{sizes} nodes, for up to {max(shape.rows for shape in self.shapes)} requests"

    def ancestors(self, shape: RoundShape) -> torch.Tensor:
        return self.storage.batch_ancestors[: shape.num_tokens].view(shape.rows, shape.verify_len)

    def attention(self, shape: RoundShape) -> AbstractContextManager[None]:
        mask = TreeMask(
            seq_lens=self._seq_lens[: shape.rows],
            ancestors=self.ancestors(shape),
            query_len=shape.verify_len,
            draft_step=0,
            chain_query_len=shape.chain.verify_len,
            extra_keys=shape.num_drafts - shape.draft_depth,
        )
        return attending_by(mask, self._layers, self._backend)
