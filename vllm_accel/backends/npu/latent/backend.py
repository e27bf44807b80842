"""vLLM's attention backend for latent attention on the NPU."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionBackend, AttentionMetadataBuilder, MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from vllm_accel.backends.npu.attention import NpuMetadata, NpuMetadataBuilder
from vllm_accel.backends.npu.graph_parameters import run_or_capture
from vllm_accel.backends.npu.latent.cache import LatentCache
from vllm_accel.backends.npu.latent.decode import LatentCall
from vllm_accel.backends.npu.latent.passes import Pass, plan_passes
from vllm_accel.backends.npu.latent.prefill import attend_expanded
from vllm_accel.backends.npu.latent.projections import ProjectingImpl
from vllm_accel.backends.npu.refusals import BLOCK_SIZE
from vllm_accel.backends.npu.refusals.latent import (
    HEAD_SIZE,
    LATENT_SIZE,
    MAX_DECODE_TOKENS,
    ROTARY_SIZE,
)
from vllm_accel.backends.npu.refusals.settings import MAX_NUM_SEQS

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

    def cut_short(self) -> Iterator[tuple[slice, "LatentMetadata"]]:
        """The other queries as batches of short ones, each with its tokens."""
        first = sum(self.decode_lens)
        for batch in self._short_batches:
            yield slice(first, first := first + sum(batch.query_lens)), batch

    @cached_property
    def _short_batches(self) -> list["LatentMetadata"]:
        pieces = []  # the row of the batch, the query length and the sequence length
        for row in range(len(self.decode_lens), len(self.query_lens)):
            end = self.seq_lens[row]
            for start in range(end - self.query_lens[row], end, MAX_DECODE_TOKENS):
                stop = min(start + MAX_DECODE_TOKENS, end)
                pieces.append((row, stop - start, stop))
        batches = []
        for part in torch.tensor(pieces, device="cpu").split(MAX_NUM_SEQS):
            rows, query_lens, seq_lens = part.T
            table = self.block_table.index_select(
                0, async_tensor_h2d(rows.tolist(), self.mask.device)
            )
            starts = torch.nn.functional.pad(query_lens.cumsum(0), (1, 0))
            batches.append(LatentMetadata(starts, seq_lens, table, self.mask, self.model_config))
        return batches

    def _slots(self, step: Pass) -> Tensor:
        table = self.block_table
        located = step.locate_keys(table.shape[1], BLOCK_SIZE)
        entries, offsets = async_tensor_h2d(located, table.device, torch.int32)
        slots: Tensor = table.flatten().index_select(0, entries) * BLOCK_SIZE + offsets
        return slots


class LatentMetadataBuilder(NpuMetadataBuilder):
    metadata_class = LatentMetadata


class LatentAttentionImpl(ProjectingImpl):
    @cached_property
    def max_keys(self) -> int:
        return MAX_EXPANDED_ROWS // self.num_heads

    def attend(
        self,
        query: Tensor,  # [T, num_heads, key_size]
        rotary_query: Tensor,  # [T, num_heads, ROTARY_SIZE], contiguous
        cache: LatentCache | None,  # None in the profiling run, as is `metadata`
        metadata: LatentMetadata | None,
        output: Tensor,  # [T, num_heads, value_size]
    ) -> None:
        # The operator takes a separate rotary part beside no other expanded sizes.
        expands = self.key_size == self.value_size == HEAD_SIZE
        if metadata is None or cache is None:
            if expands:  # The profiling run must see the memory of the largest pass.
                query.new_empty(max(self.max_keys, len(query)), self.num_heads, _EXPANDED_WIDTH)
            else:
                self.reserve_latents(query)
            output.zero_()
            return
        decoded, real = sum(metadata.decode_lens), sum(metadata.query_lens)
        if decoded:
            output[:decoded] = self._decode(
                query[:decoded], rotary_query[:decoded], cache, metadata
            )
        if real > decoded and expands:
            attend_expanded(
                query,
                rotary_query,
                output,
                cache,
                metadata.passes(self.max_keys),
                lambda latents: self.kv_b_proj(latents)[0],
                metadata.mask,
                self.scale,
            )
        elif real > decoded:
            for tokens, batch in metadata.cut_short():
                output[tokens] = self._decode(query[tokens], rotary_query[tokens], cache, batch)
        if real < len(output):
            # Later layers route and quantise pad rows too, which a NaN would upset.
            output[real:].zero_()

    def _decode(
        self, query: Tensor, rotary_query: Tensor, cache: LatentCache, metadata: LatentMetadata
    ) -> Tensor:
        """The short queries."""
        query, rotary_query = self.to_latent(query, rotary_query)
        latents = query.new_empty(self.padded_heads, len(query), LATENT_SIZE)
        query_lens = metadata.decode_lens
        call = LatentCall(
            query,
            rotary_query,
            latents,
            cache,
            metadata.block_table,
            metadata.mask,
            self.scale,
            query_lens,
        )
        run_or_capture(call, metadata.draft_step, metadata.seq_lens[: len(query_lens)])
        values: Tensor = torch_npu.npu_transpose_batchmatmul(
            latents[: self.num_heads], self.value_up, perm_y=(1, 0, 2)
        )
        return values


class LatentAttentionBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM's name for any backend that is not its own.

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[ProjectingImpl]:
        return LatentAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder[Any]]:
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
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """The layer's own cache holds only the latents. Its rotary keys are `PagedRows`."""
        is_whole_row = spec.head_size == LATENT_SIZE + ROTARY_SIZE
        return replace(spec, head_size=LATENT_SIZE) if is_whole_row else spec

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Each layer must own one run of memory."""
        return (KVCacheLayout.LBHNC,)


class NoPrefillBackend:
    """vLLM builds a prefill backend for each layer. Only its own MLA backends call one."""

    def __init__(self, **_: object) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"
