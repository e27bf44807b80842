"""Attention over a draft tree: layout BSND with a full mask, which vllm-ascend never calls."""

from itertools import product

import torch

from vllm_accel.backends.base import TreeMask, current_backend
from vllm_accel.backends.npu.refusals import HEAD_SIZES
from vllm_accel.selftest.common.trees import NO_TREES, TREES, attend_by_tree, random_tree
from vllm_accel.selftest.compare import case, expect_close, stand_in
from vllm_accel.selftest.npu.paged import MAX_LEN, PagedLayer, lengths
from vllm_accel.selftest.registry import check

_NODES, _CHAIN = 12, 4


def _check_replays(paged: PagedLayer, device: torch.device) -> None:
    backend, (sees, ancestors) = current_backend(), random_tree(_NODES)
    seq_lens = torch.full((2,), _NODES, dtype=torch.int32, device=device)
    mask = TreeMask(seq_lens, ancestors.repeat(2, 1).to(device), _NODES, 0, _CHAIN, _NODES - _CHAIN)
    layer, query = stand_in(impl=paged.impl, kv_cache=paged.cache), paged.queries(2 * _NODES)
    held, output = query.to(device), query.to(device)
    parameters, graph = backend.new_graph_parameters(), torch.cuda.CUDAGraph()
    backend.tree_attention(mask)(layer, held, paged.table, output)
    with torch.cuda.graph(graph), parameters.recording(0):
        backend.tree_attention(mask)(layer, held, paged.table, output)

    for batch in ([_NODES, 133], [MAX_LEN, 40]):
        seq_lens.copy_(torch.tensor(batch))
        chains = lengths(_CHAIN, [length - mask.extra_keys for length in batch])
        parameters.replay(0, graph.replay, {0: chains}.__getitem__)
        for row, length in enumerate(batch):
            cached = paged.cache_cpu[:, paged.table_cpu[row]].flatten(1, 2)[:, :length]
            keys, values = cached.unflatten(2, (paged.kv_heads, -1))
            nodes = slice(row * _NODES, (row + 1) * _NODES)
            expected = attend_by_tree(query[nodes], keys, values, sees, paged.window)
            expect_close(output[nodes], expected, atol=0.03)


@check(f"{TREES}, and silently", NO_TREES)
def in_a_graph(device: torch.device) -> None:
    for head_size, window in product(HEAD_SIZES, (None, 6)):
        with case(f"head size {head_size}, window {window}"):
            _check_replays(PagedLayer(head_size, window), device)
