"""The NPU behind the one device interface."""

import os
from typing import TYPE_CHECKING, Any

import torch
import torch_npu

from vllm_accel.backends.base import (
    Capabilities,
    DeviceBackend,
    GraphParameters,
    TreeAttention,
    TreeMask,
)
from vllm_accel.backends.low_precision import LowPrecisionMatmul
from vllm_accel.backends.npu.graph_parameters import AclGraphParameters, AclGraphResources
from vllm_accel.backends.npu.int8 import Int8Matmul
from vllm_accel.backends.npu.ranks import apply_hccl_mode, graphs_in
from vllm_accel.backends.npu.refusals.base import models_of
from vllm_accel.backends.npu.refusals.connectors import MOONCAKE, connector_of
from vllm_accel.backends.npu.refusals.latent import is_sparse
from vllm_accel.compat import mooncake as mooncake_compat
from vllm_accel.compat import npu as npu_compat
from vllm_accel.errors import AccelError

if TYPE_CHECKING:
    from vllm.config import ProfilerConfig, VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.profiler.wrapper import WorkerProfiler


class NpuBackend(DeviceBackend):
    # Each graph takes one of the device's 1,984 streams. The rest are left for torch_npu's
    # pools and for CANN.
    capabilities = Capabilities(
        host_lengths=True,
        max_graphs=1800,
        no_streams_signs=("207008", "207005", "lloc sq cq fail"),  # the last two on older drivers
        no_memory_signs=("207001",),
        known_to_vllm=False,
        small_kernel_buffer=True,
    )

    def __init__(self) -> None:
        self._graph_resources = AclGraphResources()

    def set_up_process(self) -> None:
        # vLLM's layers need a resolved platform, which in turn needs this module.
        from vllm_accel.backends.npu import experts, layers, lora, model_setup, offloading  # noqa: F401
        from vllm_accel.backends.npu.latent import indexer, layer  # noqa: F401

        # torch_npu reads these as it opens the device. The first gives each device's threads
        # their own share of the cores, unless the process is already bound to some.
        os.environ.setdefault("CPU_AFFINITY_CONF", "1")
        if "PYTORCH_ALLOC_CONF" not in os.environ:  # torch_npu refuses to have both
            os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
        offloading.register_runtime()
        npu_compat.alias_cuda_to_npu()
        npu_compat.copy_instead_of_uva()
        npu_compat.weak_refs_from_torch_npu()
        npu_compat.keys_before_values()
        npu_compat.before_weights_load(model_setup.prepare_model)
        npu_compat.after_adapter_loads(lora.arrange_b)
        npu_compat.replace_indexer(indexer.NpuIndexer)
        npu_compat.finalize_before_torch_npu_exits()
        npu_compat.fuse_transformers_rotary(layers.rotate_query_and_key)
        npu_compat.fuse_transformers_add_norm()

    def open_device(self, index: int) -> torch.device:
        device = torch.device("npu", index)
        torch_npu.npu.set_device(device)
        return device

    def set_up_worker(self, config: "VllmConfig", device: torch.device) -> None:
        from vllm_accel.backends.npu.trials import check_attention
        from vllm_accel.backends.sampler_check import check_sampler

        apply_hccl_mode(config)
        if connector_of(config) == MOONCAKE:
            mooncake_compat.register_aligned_memory()
            mooncake_compat.refuse_to_split_heads()
        check_sampler(device)
        check_attention(config, device)

    def check_reload(self, config: "VllmConfig") -> None:
        if config.model_config.quantization is not None:
            raise AccelError(
                "The NPU cannot reload a quantised model's weights, which it has tiled in place. "
                "Restart the server with the new checkpoint."
            )

    def needs_host_lengths(self, config: "VllmConfig") -> bool:
        return not all(is_sparse(model) for model in models_of(config))

    def new_profiler(self, config: "ProfilerConfig") -> "WorkerProfiler":
        from vllm_accel.backends.npu.profiler import NpuProfiler

        return NpuProfiler(config)

    def max_graphs(self, config: "VllmConfig") -> int:
        assert self.capabilities.max_graphs is not None
        return graphs_in(self.capabilities.max_graphs, config)

    def new_graph_parameters(self) -> GraphParameters:
        return AclGraphParameters(self._graph_resources)

    def round_attention_builders(self) -> tuple[type, ...]:
        from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

        from vllm_accel.backends.npu.attention import NpuMetadataBuilder
        from vllm_accel.backends.npu.latent.backend import LatentMetadataBuilder
        from vllm_accel.backends.npu.latent.sparse import SparseMetadataBuilder

        return (
            NpuMetadataBuilder,
            LatentMetadataBuilder,
            SparseMetadataBuilder,
            GDNAttentionMetadataBuilder,
        )

    def tree_attention(self, mask: TreeMask) -> TreeAttention:
        from vllm_accel.backends.npu.tree_attention import NpuTreeAttention

        return NpuTreeAttention(mask)

    def tree_attention_unsupported_reason(self, layer: "Attention") -> str | None:
        """The mask covers every layer that this device serves at all."""
        return None

    def max_cache_bytes(self, config: "VllmConfig", layers: dict[str, Any]) -> int:
        from vllm_accel.backends.npu.cache_limit import max_bytes

        return max_bytes(config, layers)

    def low_precision_matmul(self) -> type[LowPrecisionMatmul]:
        return Int8Matmul
