"""vLLM's attention backend for latent attention on the NPU."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import split_kv_b_proj
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionLayer,
    MLAAttentionImpl,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_accel.backends.npu.attention import NpuMetadata, NpuMetadataBuilder
from vllm_accel.backends.npu.graph_parameters import run_or_capture
from vllm_accel.backends.npu.latent.cache import LatentCache
from vllm_accel.backends.npu.latent.decode import LatentCall
from vllm_accel.backends.npu.latent.passes import Pass, plan_passes
from vllm_accel.backends.npu.latent.prefill import attend_expanded
from vllm_accel.backends.npu.refusals import BLOCK_SIZE
from vllm_accel.backends.npu.refusals.latent import (
    HEAD_SIZE,
    LATENT_SIZE,
    MAX_DECODE_TOKENS,
    ROTARY_SIZE,
)
from vllm_accel.errors import AccelError

# Keys times heads in one pass over a prompt. With their copies, those take 288 MiB.
MAX_EXPANDED_ROWS = 1 << 18
_EXPANDED_WIDTH = 4 * HEAD_SIZE + ROTARY_SIZE


@dataclass
class LatentMetadata(NpuMetadata):
    mask: Tensor  # always causal
    _passes: dict[int, list[tuple[Pass, Tensor]]] = field(default_factory=dict)

    @cached_property
    def decode_lens(self) -> list[int]:
        """The short queries, which vLLM sorts to the front of a batch."""
        return list(takewhile(lambda length: length <= MAX_DECODE_TOKENS, self.query_lens))

    def passes(self, max_keys: int) -> list[tuple[Pass, Tensor]]:
        """Over the other queries, with the cache slots that each reads. All layers share them."""
        if max_keys not in self._passes:
            steps = plan_passes(self.query_lens, self.seq_lens, len(self.decode_lens), max_keys)
            self._passes[max_keys] = [(step, self._slots(step)) for step in steps]
        return self._passes[max_keys]

    def _slots(self, step: Pass) -> Tensor:
        table = self.block_table
        located = step.locate_keys(table.shape[1], BLOCK_SIZE)
        entries, offsets = async_tensor_h2d(located, table.device, torch.int32)
        slots: Tensor = table.flatten().index_select(0, entries) * BLOCK_SIZE + offsets
        return slots


class LatentMetadataBuilder(NpuMetadataBuilder):
    metadata_class = LatentMetadata


class LatentAttentionImpl(MLAAttentionImpl[LatentMetadata]):
    def __init__(
        self, num_heads: int, scale: float, kv_b_proj: ColumnParallelLinear, **_: object
    ) -> None:
        """The other arguments have the only values that the refusals let through."""
        self.num_heads, self.scale, self.kv_b_proj = num_heads, scale, kv_b_proj
        self.max_keys = MAX_EXPANDED_ROWS // num_heads
        # Contiguous copies of the two halves of `kv_b_proj`. vLLM's are strided views.
        self._query_up: Tensor | None = None  # [num_heads, HEAD_SIZE, LATENT_SIZE]
        self._value_up: Tensor | None = None  # [num_heads, LATENT_SIZE, HEAD_SIZE]

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        input_scale = getattr(self.kv_b_proj, "input_scale", None)
        if input_scale is not None and input_scale.numel():
            # vLLM recovers a quantised weight by multiplying an identity matrix with it.
            raise AccelError(
                "Latent attention takes the weight of kv_b_proj apart, which a static input scale "
                "would spoil. Use a checkpoint that leaves that layer unquantised or dynamic."
            )
        sizes = (LATENT_SIZE, self.num_heads, HEAD_SIZE, HEAD_SIZE)
        keys, values = split_kv_b_proj(self.kv_b_proj, act_dtype, *sizes)
        query_up, value_up = keys.detach().permute(1, 2, 0), values.detach().transpose(0, 1)
        if self._query_up is None or self._value_up is None:
            self._query_up, self._value_up = query_up.contiguous(), value_up.contiguous()
        else:  # Graphs hold the addresses.
            self._query_up.copy_(query_up)
            self._value_up.copy_(value_up)

    def attend(
        self,
        query: Tensor,  # [T, num_heads, HEAD_SIZE]
        rotary_query: Tensor,  # [T, num_heads, ROTARY_SIZE], contiguous
        kv_cache: Tensor,
        metadata: LatentMetadata | None,
        output: Tensor,  # [T, num_heads, HEAD_SIZE]
    ) -> None:
        if metadata is None:  # The profiling run, which must see the memory of the largest pass.
            query.new_empty(max(self.max_keys, len(query)), self.num_heads, _EXPANDED_WIDTH)
            output.zero_()
            return
        decoded, real = sum(metadata.decode_lens), sum(metadata.query_lens)
        if decoded:
            queries = query[:decoded], rotary_query[:decoded]
            output[:decoded] = self.forward_mqa(queries, kv_cache, metadata)[0]
        if real > decoded:
            attend_expanded(
                query,
                rotary_query,
                output,
                LatentCache.of(kv_cache),
                metadata.passes(self.max_keys),
                lambda latents: self.kv_b_proj(latents)[0],
                metadata.mask,
                self.scale,
            )
        if real < len(output):
            # Later layers route and quantise pad rows too, which a NaN would upset.
            output[real:].zero_()

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: LatentMetadata,
        layer: AttentionLayer | None = None,
    ) -> tuple[Tensor, None]:
        """The short queries. Unlike vLLM's backends, this also projects them up and down."""
        query, rotary_query = q
        assert self._query_up is not None, "the weights have not been loaded"
        query = torch.bmm(query.transpose(0, 1), self._query_up).transpose(0, 1).contiguous()
        latents = query.new_empty(self.num_heads, len(query), LATENT_SIZE)
        query_lens = attn_metadata.decode_lens
        call = LatentCall(
            query,
            rotary_query,
            latents,
            LatentCache.of(kv_c_and_k_pe_cache),
            attn_metadata.block_table,
            attn_metadata.mask,
            self.scale,
            query_lens,
        )
        run_or_capture(call, attn_metadata.draft_step, attn_metadata.seq_lens[: len(query_lens)])
        return torch_npu.npu_transpose_batchmatmul(latents, self._value_up, perm_y=(1, 0, 2)), None


class LatentAttentionBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend that is not its own.

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[LatentAttentionImpl]:
        return LatentAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[LatentMetadataBuilder]:
        return LatentMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [BLOCK_SIZE]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [LATENT_SIZE + ROTARY_SIZE]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Each layer must own one run of memory, which `LatentCache` divides."""
        return (KVCacheLayout.LBHNC,)


class NoPrefillBackend:
    """vLLM builds a prefill backend for each layer. Only its own MLA backends call one."""

    def __init__(self, **_: object) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"
