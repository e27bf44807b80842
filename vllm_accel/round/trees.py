"""An engine's parts for draft trees."""

from contextlib import AbstractContextManager

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.backends.base import DeviceBackend, TreeMask
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.tree.attention import attending_by, layers_named
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.drafters.tree.storage import TreeStorage
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.tree_verify import TreeVerifier
from vllm_accel.worker.v2 import tree_support as support
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator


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
    if isinstance(drafter := runner.speculator, AccelSpeculator):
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
        assert isinstance(speculator, AccelSpeculator)
        tokens = max(shape.num_tokens for shape in shapes)
        self.storage = TreeStorage(states.max_num_reqs, tokens, runner.device)
        pool = NodePool(
            self.storage,
            rows=max(shape.rows for shape in shapes),
            depth=shapes[0].draft_depth,
            max_nodes=max(shape.num_drafts for shape in shapes),
        )
        self.drafter = speculator.tree_drafter(pool)
        drafters = speculator.attention_layer_names()
        layers = [
            (layer, index)
            for index, group in enumerate(runner.kv_cache_config.kv_cache_groups)
            for layer in layers_named(runner.vllm_config, set(group.layer_names) - drafters)
        ]
        self._layers = [layer for layer, _ in layers]
        from_drafter = self.drafter.num_from_drafter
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
