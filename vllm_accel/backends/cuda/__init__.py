"""NVIDIA GPUs."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from vllm_accel.backends.base import (
    Capabilities,
    DeviceBackend,
    GraphParameters,
    TopPSampler,
    TreeAttention,
    TreeMask,
)
from vllm_accel.backends.fused_pass import FusedPass
from vllm_accel.backends.low_precision import LowPrecisionMatmul

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention


class CudaBackend(DeviceBackend):
    capabilities = Capabilities(trees_by_default=True, times_low_precision=True, replayssm=True)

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

    def can_capture_metadata(self, builder: object) -> bool:
        # These go by name, because importing them needs packages that may be missing.
        name = type(builder).__name__
        if name == "FlashInferMetadataBuilder":
            # Its trtllm-gen and XQA kernels read lengths on the device. The native ones plan from
            # lengths on the host, and so does any attention that is not causal.
            on_device = getattr(builder, "use_trtllm_decode_attention", False)
            return on_device and not cast(Any, builder).attention_config.use_non_causal
        latent = ("TritonMLAMetadataBuilder", "FlashAttnMLAMetadataBuilder")
        return name in latent or super().can_capture_metadata(builder)

    def tree_attention(self, mask: TreeMask) -> TreeAttention:
        from vllm_accel.backends.cuda.tree_attention import attend

        return partial(attend, mask)

    def tree_attention_unsupported_reason(self, layer: "Attention") -> str | None:
        from vllm_accel.backends.cuda.tree_attention import unsupported_reason

        return unsupported_reason(layer)

    def top_p_sampler(self) -> TopPSampler:
        from vllm_accel.backends.cuda.top_p import sample_top_p

        return sample_top_p

    def low_precision_matmul(self) -> type[LowPrecisionMatmul]:
        from vllm_accel.backends.cuda.int4 import Int4Matmul

        return Int4Matmul

    def fused_pass(self) -> type[FusedPass]:
        from vllm_accel.backends.cuda.fused.decoder import FusedDecoder

        return FusedDecoder

    def replayssm_verify(self) -> Callable[..., None]:
        from vllm_accel.backends.cuda.delta_rule import replayssm_verify

        return replayssm_verify

    def lasting_draft_metadata_builders(self) -> tuple[type, ...]:
        from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

        # Its update only plans how many ways to split each sequence, and any plan is correct.
        return (FlashAttentionMetadataBuilder,)
