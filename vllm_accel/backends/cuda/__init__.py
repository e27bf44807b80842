"""NVIDIA GPUs."""

from vllm_accel.backends.base import Capabilities, DeviceBackend, GraphParameters
from vllm_accel.backends.low_precision import LowPrecisionMatmul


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

    def low_precision_matmul(self) -> type[LowPrecisionMatmul]:
        from vllm_accel.backends.cuda.int4 import Int4Matmul

        return Int4Matmul

    def lasting_draft_metadata_builders(self) -> tuple[type, ...]:
        from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

        # Its update only plans how many ways to split each sequence, and any plan is correct.
        return (FlashAttentionMetadataBuilder,)
