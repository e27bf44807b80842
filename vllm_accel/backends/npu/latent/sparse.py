"""Sparse attention, as in DeepSeek-V3.2 and GLM-5: an indexer chooses the keys of each query.

Both operators read their lengths on the device, so a graph of them needs no update.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch_npu
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec

from vllm_accel.backends.npu.fused_attention import CAUSAL
from vllm_accel.backends.npu.latent.backend import LatentAttentionBackend
from vllm_accel.backends.npu.latent.cache import LatentCache
from vllm_accel.backends.npu.latent.projections import ProjectingImpl
from vllm_accel.backends.npu.refusals.latent import MAX_DECODE_TOKENS

_LATENT_MODE = 2  # `attention_mode`: a latent is both key and value


class Requests(NamedTuple):
    """A batch as both operators take it. All three are int32, on the device."""

    query_ends: Tensor  # [num_reqs]
    seq_lens: Tensor  # [num_reqs]
    block_table: Tensor  # [num_reqs, max_blocks]


def choose_keys(
    query: Tensor,  # [T, index heads, INDEX_SIZE]
    weights: Tensor,  # [T, index heads]
    keys: Tensor,  # [num_blocks, block_size, 1, INDEX_SIZE]
    requests: Requests,
    count: int,
) -> Tensor:
    """[T, 1, count]: each query's best positions, and then -1 where it has fewer."""
    chosen: Tensor = torch_npu.npu_lightning_indexer(
        query,
        keys,
        weights,
        actual_seq_lengths_query=requests.query_ends,
        actual_seq_lengths_key=requests.seq_lens,
        block_table=requests.block_table,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=count,
        sparse_mode=CAUSAL,
    )[0]
    return chosen


def attend_to_chosen(
    query: Tensor,  # [T, heads, LATENT_SIZE], as is the result
    rotary_query: Tensor,  # [T, heads, ROTARY_SIZE]
    chosen: Tensor,
    cache: LatentCache,
    requests: Requests,
    scale: float,
) -> Tensor:
    attended: Tensor = torch_npu.npu_sparse_flash_attention(
        query,
        cache.latents,
        cache.latents,
        chosen,
        scale,
        block_table=requests.block_table,
        actual_seq_lengths_query=requests.query_ends,
        actual_seq_lengths_kv=requests.seq_lens,
        query_rope=rotary_query,
        key_rope=cache.rotary_keys,
        sparse_block_size=1,
        layout_query="TND",
        layout_kv="PA_BSND",
        sparse_mode=CAUSAL,
        attention_mode=_LATENT_MODE,
    )[0]
    return attended


@dataclass
class SparseMetadata(AttentionMetadata):
    """Views of the runner's buffers, so a graph reads each step's values."""

    requests: Requests
    num_tokens: int
    shortest_query: int

    def padded_requests(self) -> Requests:
        """A graph's pad requests have no keys, and so attend to their share of the null block."""
        seq_lens = self.requests.seq_lens.clamp(min=self.shortest_query)
        return self.requests._replace(seq_lens=seq_lens)


class SparseMetadataBuilder(AttentionMetadataBuilder[SparseMetadata]):
    _cudagraph_support: ClassVar[AttentionCGSupport] = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        counts = np.arange(1, vllm_config.scheduler_config.max_num_seqs + 1, dtype=np.int32)
        # By query length. A graph keeps these, as vLLM's own leave pad tokens to no request.
        self._uniform_ends = {
            length: torch.from_numpy(length * counts).to(device)
            for length in range(1, MAX_DECODE_TOKENS + 1)
        }

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        common = common_attn_metadata
        starts = common.query_start_loc_cpu[: common.num_reqs + 1].numpy()
        query_lens = np.trim_zeros(np.diff(starts), "b")
        num_reqs, shortest = len(query_lens), int(query_lens.min())
        query_ends = common.query_start_loc[1:]
        if shortest == query_lens.max():
            query_ends = self._uniform_ends.get(shortest, query_ends)
        requests = Requests(
            query_ends[:num_reqs], common.seq_lens[:num_reqs], common.block_table_tensor[:num_reqs]
        )
        return SparseMetadata(requests, num_tokens=int(starts[-1]), shortest_query=shortest)

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        """The draft loop advances the lengths in place."""


class SparseAttentionImpl(ProjectingImpl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(self, topk_indices_buffer: Tensor, indexer: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        # [max_tokens, 1, count] A layer without an indexer takes the last choice that one made.
        self._chosen = topk_indices_buffer[:, None]
        self._indexer = indexer

    def attend(
        self,
        query: Tensor,  # [T, num_heads, key_size]
        rotary_query: Tensor,  # [T, num_heads, ROTARY_SIZE]
        cache: LatentCache | None,  # None in the profiling run, as is `metadata`
        metadata: SparseMetadata | None,
        output: Tensor,  # [T, num_heads, value_size]
        index_query: Tensor | None = None,
        index_weights: Tensor | None = None,
    ) -> None:
        if metadata is None or cache is None:
            self.reserve_latents(query)
            output.zero_()
            return
        real, requests = metadata.num_tokens, metadata.padded_requests()
        chosen = self._chosen[:real]
        if index_query is not None and index_weights is not None:
            keys, count = self._indexer.k_cache.rows, chosen.shape[2]
            chosen.copy_(
                choose_keys(index_query[:real], index_weights[:real], keys, requests, count)
            )
        query, rotary_query = self.to_latent(query[:real], rotary_query[:real])
        latents = attend_to_chosen(query, rotary_query, chosen, cache, requests, self.scale)
        by_head = latents.transpose(0, 1)[: self.num_heads]
        output[:real] = torch.bmm(by_head, self.value_up).transpose(0, 1)
        if real < len(output):
            # Later layers route and quantise pad rows too, which a NaN would upset.
            output[real:].zero_()


class SparseAttentionBackend(LatentAttentionBackend):
    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[ProjectingImpl]:
        return SparseAttentionImpl

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder[Any]]:
        return SparseMetadataBuilder
