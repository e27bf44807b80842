"""Gives attention layers the device's tree attention, while a pass is captured."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from vllm_accel.backends.base import DeviceBackend, TreeMask
from vllm_accel.backends.block_tables import LayerTables
from vllm_accel.compat import worker as worker_compat


def layers_named(config: VllmConfig, names: Iterable[str]) -> list[Attention]:
    return [config.compilation_config.static_forward_context[name] for name in sorted(names)]


def attending_by(
    mask: TreeMask, layers: list[Attention], tables: LayerTables, backend: DeviceBackend
) -> AbstractContextManager[None]:
    by_mask = backend.tree_attention(mask)

    def attend(layer: Attention, query: torch.Tensor, output: torch.Tensor) -> None:
        by_mask(layer, query, tables[layer.layer_name], output)

    return worker_compat.attention_replaced(layers, attend)
