"""An engine's parts for draft trees."""

from contextlib import AbstractContextManager

import torch
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.backends.base import DeviceBackend, TreeMask
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.shape import RoundShape
from vllm_accel.worker.v2.spec_decode.speculator import AccelSpeculator
from vllm_accel.worker.v2.tree import support
from vllm_accel.worker.v2.tree.attention import attending_by, layers_named
from vllm_accel.worker.v2.tree.drafter import TreeDrafter
from vllm_accel.worker.v2.tree.storage import TreeStorage
from vllm_accel.worker.v2.tree.verify import TreeVerifier


def build_trees(
    runner: GPUModelRunner, chains: list[RoundShape], backend: DeviceBackend
) -> "Trees | str":
    """The parts, or why this engine keeps chains. Call it once the KV cache exists."""
    config = runner.vllm_config
    asked, nodes = SpeculationOptions.of(config).tree_nodes, support.most_nodes(config, backend)
    if not nodes:
        return "not asked for" if asked is None else f"tree_nodes is {asked}"
    shapes = support.tree_shapes(config, nodes, chains)
    feature = support.unsupported_reason(config, runner.kv_cache_config, runner.speculator, backend)
    if feature is None and shapes:
        return Trees(runner.speculator, shapes, runner.req_states, runner.input_buffers)
    reason = f"not supported with {feature}" if feature else "no full graph has room for one"
    if asked:
        note_downgrade(
            f"no draft trees: {reason}", 'Remove "tree_nodes" from --speculative-config.'
        )
    return reason


class Trees:
    """Implements `TargetTrees`."""

    def __init__(
        self,
        speculator: AccelSpeculator,
        shapes: list[RoundShape],
        req_states: RequestState,
        input_buffers: InputBuffers,
    ) -> None:
        self.shapes, self._backend = shapes, speculator.context.backend
        self._seq_lens = input_buffers.seq_lens
        rows, tokens = req_states.max_num_reqs, max(shape.num_tokens for shape in shapes)
        self.storage = TreeStorage(rows, tokens, speculator.device)
        self.drafter = TreeDrafter(speculator, self.storage, shapes)
        config, drafters = speculator.vllm_config, speculator.attention_layer_names()
        layers = [
            (layer, index)
            for index, group in enumerate(speculator.kv_cache_config.kv_cache_groups)
            for layer in layers_named(config, set(group.layer_names) - drafters)
        ]
        self._layers = [layer for layer, _ in layers]
        from_drafter = speculator.lookup.num_from_drafter() if speculator.lookup else None
        self.verifier = TreeVerifier(self.storage, layers, req_states.draft_tokens, from_drafter)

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
