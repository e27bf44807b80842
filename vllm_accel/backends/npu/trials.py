"""As a worker starts, tries the forms of attention that are not known to work in CANN.

A fault in one of them would give wrong text and no error. `vllm-accel selftest` has more cases.
"""

from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.math_utils import next_power_of_2

from vllm_accel.backends.base import Lengths, TreeMask, current_backend
from vllm_accel.backends.npu.attention import NpuAttentionImpl, NpuMetadata
from vllm_accel.backends.npu.fused_attention import new_causal_mask
from vllm_accel.backends.npu.latent.cache import LatentCache
from vllm_accel.backends.npu.latent.indexer import write_index_keys
from vllm_accel.backends.npu.latent.sparse import Requests, attend_to_chosen, choose_keys
from vllm_accel.backends.npu.refusals import BLOCK_SIZE
from vllm_accel.backends.npu.refusals.latent import INDEX_SIZE, LATENT_SIZE, ROTARY_SIZE, is_sparse
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.errors import AccelError

_HEADS, _QUERIES, _KEYS = 2, 4, BLOCK_SIZE + 2
_BLOCKS = [2, 1]


@torch.inference_mode()
def check_attention(config: VllmConfig, device: torch.device) -> None:
    if (model := config.model_config) is None:
        return
    if is_sparse(model):
        text, dtype = model.hf_text_config, cast(torch.dtype, model.dtype)
        heads = next_power_of_2(model.get_num_attention_heads(config.parallel_config))
        if not attends_sparsely(device, dtype, heads, text.index_n_heads, text.index_topk):
            raise _wrong(
                "over the keys that its indexer chooses", "Serve a model with full attention"
            )
    if model.use_mla:
        return
    has_trees = (
        SpeculationOptions.of(config).tree_nodes and config.compilation_config.cudagraph_mode
    )
    if not (model.is_hybrid or has_trees):
        return
    request = _Request(config, device)
    if model.is_hybrid and not request.attends_causally():
        raise _wrong("over keys and values that share pages", "Serve a model that is no hybrid")
    if has_trees and not request.attends_to_a_tree():
        raise _wrong("over a draft tree", 'Set "tree_nodes" to 0 in --speculative-config')
    del request
    torch.accelerator.empty_cache()


def _wrong(form: str, cure: str) -> AccelError:
    return AccelError(
        f"This CANN's attention {form} differs from the CPU's, so replies would be wrong. {cure}, "
        "or install the versions that `vllm-accel doctor` expects."
    )


def _agrees(output: Tensor, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> bool:
    """`query` and `output` are [queries, heads, size], the next two [keys, 1, size]."""
    query, key, value = (x.float().transpose(0, 1) for x in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible)
    return torch.allclose(output.cpu().float(), expected.transpose(0, 1), atol=0.06, rtol=0.02)


class _Request:
    """One layer's cache, laid out as the model's, with one request that crosses a block's edge."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self._model, self._device = config.model_config, device
        size, dtype = self._model.get_head_size(), self._model.dtype
        generator = torch.Generator().manual_seed(0)
        rows = torch.randn(2, _KEYS, 1, size, generator=generator, device="cpu").to(dtype)
        self._key, self._value = rows
        # One head of each query prefers the first key, and the other the second last.
        self._query = self._key[[0, -2], 0].repeat(_QUERIES, 1, 1)
        cache = torch.zeros(2, 3, BLOCK_SIZE, size, dtype=rows.dtype, device=device).transpose(0, 1)
        self._layer: Any = SimpleNamespace(
            impl=NpuAttentionImpl(_HEADS, size, size**-0.5, num_kv_heads=1),
            kv_cache=cache.contiguous() if self._model.is_hybrid else cache,
        )
        self._table = _ints([_BLOCKS]).to(device)
        slots = [_BLOCKS[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in range(_KEYS)]
        self._layer.impl.do_kv_cache_update(
            self._layer,
            self._key.to(device),
            self._value.to(device),
            self._layer.kv_cache,
            _ints(slots).long().to(device),
        )

    def attends_causally(self) -> bool:
        metadata = NpuMetadata(
            query_start_loc_cpu=_ints([0, _QUERIES]),
            seq_lens_cpu=_ints([_KEYS]),
            block_table=self._table,
            mask=new_causal_mask(self._device),
            model_config=SimpleNamespace(max_model_len=_KEYS),  # type: ignore[arg-type]
        )
        query, layer = self._query.to(self._device), self._layer
        output = torch.zeros_like(query)
        layer.impl.forward(layer, query, query, query, layer.kv_cache, metadata, output)
        return _agrees(output, self._query, self._key, self._value, _causal())

    def attends_to_a_tree(self) -> bool:
        """From a graph that was captured with no context. The last node is the root's child."""
        backend, graph = current_backend(), torch.cuda.CUDAGraph()
        seq_lens = _ints([_QUERIES]).to(self._device)
        mask = TreeMask(
            seq_lens=seq_lens,
            ancestors=_ints([[0b0001, 0b0011, 0b0111, 0b1001]]).long().to(self._device),
            query_len=_QUERIES,
            draft_step=0,
            chain_query_len=_QUERIES,
            extra_keys=0,
        )
        query, parameters = self._query.to(self._device), backend.new_graph_parameters()
        output = torch.zeros_like(query)
        backend.tree_attention(mask)(self._layer, query, self._table, output)
        with torch.cuda.graph(graph), parameters.recording(0):
            backend.tree_attention(mask)(self._layer, query, self._table, output)
        seq_lens.fill_(_KEYS)
        lengths = Lengths(query_lens=np.array([_QUERIES]), seq_lens=np.array([_KEYS]))
        parameters.replay(0, graph.replay, lambda step: lengths)
        visible = _causal()
        visible[-1, -3:-1] = False
        return _agrees(output, self._query, self._key, self._value, visible)


def attends_sparsely(
    device: torch.device, dtype: torch.dtype, heads: int, index_heads: int, count: int
) -> bool:
    """Two queries with fewer keys than `count`, and two with more, in blocks of reversed order."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(dtype)

    blocks = count // BLOCK_SIZE + 2
    seen = [1, 2, blocks * BLOCK_SIZE - 1, blocks * BLOCK_SIZE]  # keys, by each query
    latents, rotary_keys, index_keys = (
        normal(seen[-1], 1, size) for size in (LATENT_SIZE, ROTARY_SIZE, INDEX_SIZE)
    )
    query = 3 * normal(4, heads, LATENT_SIZE + ROTARY_SIZE)
    index_query, weights = normal(4, index_heads, INDEX_SIZE), normal(4, index_heads)
    table = _ints([list(reversed(range(blocks)))] * 2)
    slots = (table[0, :, None] * BLOCK_SIZE + _ints(list(range(BLOCK_SIZE)))).flatten().long()
    requests = Requests(_ints([2, 4]).to(device), _ints(seen[1::2]).to(device), table.to(device))

    def paged(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (blocks, BLOCK_SIZE)).flip(0).to(device)

    index_cache = torch.zeros_like(paged(index_keys))
    write_index_keys(index_cache, index_keys.to(device), slots.to(device))
    chosen = choose_keys(index_query.to(device), weights.to(device), index_cache, requests, count)
    output = attend_to_chosen(
        query[..., :LATENT_SIZE].contiguous().to(device),
        query[..., LATENT_SIZE:].contiguous().to(device),
        chosen,
        LatentCache(paged(latents), paged(rotary_keys)),
        requests,
        scale=query.shape[2] ** -0.5,
    )

    products = index_query.float() @ index_keys[:, 0].float().T
    scores = (weights[..., None].float() * products.relu()).sum(1)
    visible = torch.zeros_like(scores, dtype=torch.bool)
    for row, keys in enumerate(seen):
        best, given = scores[row, :keys].topk(min(count, keys)).values, chosen[row, 0].tolist()
        given = [position for position in set(given) if 0 <= position < keys]
        # Rounding may decide between keys that nearly tie.
        if len(given) != len(best) or scores[row, given].min() < best[-1] - 0.05 * scores.std():
            return False
        visible[row, given] = True
    return _agrees(output, query, torch.cat([latents, rotary_keys], 2), latents, visible)


def _ints(values: list[int] | list[list[int]]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cpu")


def _causal() -> Tensor:
    return torch.ones(_QUERIES, _KEYS, dtype=torch.bool, device="cpu").tril(_KEYS - _QUERIES)
