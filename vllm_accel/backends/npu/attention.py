"""vLLM's attention backend for the NPU."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
import torch_npu
from vllm.config import ModelConfig, VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_accel.backends.base import block_step
from vllm_accel.backends.npu import cache_limit
from vllm_accel.backends.npu.fused_attention import (
    AttentionCall,
    AttentionInputs,
    PagedCache,
    new_causal_mask,
)
from vllm_accel.backends.npu.graph_parameters import run_or_capture
from vllm_accel.backends.npu.refusals import BLOCK_SIZE, HEAD_SIZES
from vllm_accel.errors import AccelError


@dataclass
class NpuMetadata(AttentionMetadata):
    """Lengths become lists on first use, which a replayed graph never makes of them."""

    query_start_loc_cpu: torch.Tensor  # [num_reqs + 1]
    seq_lens_cpu: torch.Tensor  # [num_reqs], exact
    block_table: torch.Tensor  # [num_reqs, max_blocks]
    mask: torch.Tensor | None  # None if attention is not causal
    # Its max_model_len may still shrink to fit the KV cache.
    model_config: ModelConfig
    # 0 for the target and the drafter's prefill, s for the drafter's s-th decode, or a
    # `block_step`.
    draft_step: int = 0
    _seq_lens: dict[int, list[int]] = field(default_factory=dict)

    @cached_property
    def query_lens(self) -> list[int]:
        """Without the empty requests that pad a batch."""
        return list(np.trim_zeros(np.diff(self.query_start_loc_cpu.numpy()).tolist(), "b"))

    @property
    def seq_lens(self) -> list[int]:
        if self.draft_step not in self._seq_lens:
            # The draft loop builds its metadata once, with the lengths of step 1.
            lens = self.seq_lens_cpu.numpy()[: len(self.query_lens)] + max(self.draft_step - 1, 0)
            self._seq_lens[self.draft_step] = lens.clip(
                max=self.model_config.max_model_len
            ).tolist()
        return self._seq_lens[self.draft_step]


class NpuMetadataBuilder(AttentionMetadataBuilder[NpuMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True
    metadata_class: ClassVar[type[NpuMetadata]] = NpuMetadata

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        num_blocks = vllm_config.cache_config.num_gpu_blocks or 0
        if num_blocks > (max_blocks := cache_limit.max_blocks(kv_cache_spec, vllm_config)):
            raise AccelError(
                f"The KV cache has {num_blocks} blocks, but the NPU's attention can address only "
                f"{max_blocks} for this model. Pass --num-gpu-blocks-override {max_blocks}."
            )
        self._mask = new_causal_mask(device)
        speculation = vllm_config.speculative_config
        layers = vllm_config.compilation_config.static_forward_context
        self._drafts_blocks = bool(
            speculation
            and speculation.speculator_config.parallel_drafting
            and all(getattr(layers[name], "is_draft_layer", False) for name in layer_names)
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> NpuMetadata:
        common = common_attn_metadata
        # The runner makes this bound exact, because the backend declares `host_lengths`.
        assert common.seq_lens_cpu_upper_bound is not None
        return self.metadata_class(
            common.query_start_loc_cpu[: common.num_reqs + 1],
            common.seq_lens_cpu_upper_bound,
            common.block_table_tensor,
            self._mask if common.causal else None,
            self.vllm_config.model_config,
            block_step(common.max_query_len) if self._drafts_blocks else 0,
        )

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> NpuMetadata:
        common = common_attn_metadata
        if common.seq_lens_cpu_upper_bound is None:  # a block drafter's dummy batch has no context
            common = replace(common, seq_lens_cpu_upper_bound=common.query_start_loc_cpu.diff())
        return self.build(0, common)

    def update_draft_decode_metadata(self, metadata: NpuMetadata) -> None:
        if not self._drafts_blocks:
            metadata.draft_step += 1


class NpuAttentionImpl(AttentionImpl[NpuMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        plain = alibi_slopes is None and sinks is None and not logits_soft_cap
        if not plain or attn_type != AttentionType.DECODER:
            raise AccelError(
                "The NPU has only causal attention, without ALiBi, sinks or a soft cap. "
                "Try vllm-ascend for this model."
            )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = scale
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype

    def do_kv_cache_update(
        self,
        layer: AttentionLayer,
        key: torch.Tensor,  # [T, num_kv_heads, head_size]
        value: torch.Tensor,
        kv_cache: torch.Tensor,  # [num_blocks, 2, block_size, num_kv_heads * head_size]
        slot_mapping: torch.Tensor,  # [T] or shorter
    ) -> None:
        if kv_cache.numel() == 0:  # The profiling run has no cache.
            return
        cache = PagedCache.of(kv_cache)
        num_tokens = min(len(key), len(slot_mapping))
        torch_npu.npu_scatter_pa_kv_cache(
            key[:num_tokens].contiguous(),
            value[:num_tokens].contiguous(),
            cache.keys.unflatten(-1, (-1, self.head_size)),
            cache.values.unflatten(-1, (-1, self.head_size)),
            cache.slots(slot_mapping[:num_tokens]),
            cache_mode="Norm",
        )

    def forward(
        self,
        layer: AttentionLayer,
        query: torch.Tensor,  # [T, num_heads, head_size]
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: NpuMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # The profiling run.
            return output.zero_()
        query_lens, seq_lens = attn_metadata.query_lens, attn_metadata.seq_lens
        num_tokens = sum(query_lens)
        if num_tokens < len(output):
            # Later layers route and quantise pad rows too, which a NaN would upset.
            output[num_tokens:].zero_()
        cache = PagedCache.of(kv_cache)
        inputs = AttentionInputs(
            cache.keys,
            cache.values,
            cache.blocks(attn_metadata.block_table),
            attn_metadata.mask,
            self.scale,
            self.sliding_window,
        )
        call = AttentionCall(query[:num_tokens], output[:num_tokens], inputs, query_lens)
        run_or_capture(call, attn_metadata.draft_step, seq_lens)
        return output


class NpuAttentionBackend(AttentionBackend):
    # So the write stays inside a piecewise graph.
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend that is not its own.

    @staticmethod
    def get_impl_cls() -> type[NpuAttentionImpl]:
        return NpuAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[NpuMetadataBuilder]:
        return NpuMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [BLOCK_SIZE]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_SIZES)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """Store keys as one "head" and values as another: the layout makes each contiguous."""
        if spec.state_content_bytes:
            return spec
        row_bytes = spec.num_kv_heads * spec.head_size * spec.dtype.itemsize
        return replace(spec, num_head_slots=2, state_content_bytes=row_bytes)

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        # The second is for layers of different shapes; see `compat.npu.keys_before_values`.
        # Only a hybrid's cache stays in it.
        return (KVCacheLayout.LHBNC, KVCacheLayout.LBHNC)
