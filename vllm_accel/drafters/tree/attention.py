"""Gives attention layers the device's tree attention, while a pass is captured."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention

from vllm_accel.backends.base import DeviceBackend, TreeMask
from vllm_accel.compat import worker as worker_compat


def layers_named(config: VllmConfig, names: Iterable[str]) -> list[Attention]:
    return [config.compilation_config.static_forward_context[name] for name in sorted(names)]


def attending_by(
    mask: TreeMask, layers: list[Attention], backend: DeviceBackend
) -> AbstractContextManager[None]:
    return worker_compat.attention_replaced(layers, backend.tree_attention(mask))
