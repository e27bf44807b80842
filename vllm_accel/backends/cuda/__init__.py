"""NVIDIA GPUs."""

from vllm_accel.backends.base import Capabilities, DeviceBackend, GraphParameters


class CudaBackend(DeviceBackend):
    capabilities = Capabilities()

    def new_graph_parameters(self) -> GraphParameters:
        return GraphParameters()

    def round_attention_builders(self) -> tuple[type, ...]:
        # These modules need a resolved platform, which in turn needs this one.
        from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder
        from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
        from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder

        return (
            FlashAttentionMetadataBuilder,
            TritonAttentionMetadataBuilder,
            GDNAttentionMetadataBuilder,
        )
