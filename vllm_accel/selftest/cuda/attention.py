"""Our decode attention, for chains and trees."""

import torch

from vllm_accel.backends.cuda.attention import decode_attention
from vllm_accel.selftest.common.trees import NO_TREES, TREES, attend_by_tree, random_tree
from vllm_accel.selftest.compare import case, expect_close, ints, normal
from vllm_accel.selftest.registry import check

_HEADS, _KV_HEADS, _BLOCK, _MAX_BLOCKS = 6, 2, 16, 40


def _check_batch(
    device: torch.device, dtype: torch.dtype, size: int, nodes: int, tree: bool, window: int | None
) -> None:
    seq_lens = [nodes, 70, _MAX_BLOCKS * _BLOCK]
    table = torch.randperm(len(seq_lens) * _MAX_BLOCKS).view(len(seq_lens), -1)
    cache = normal(table.numel(), _KV_HEADS, _BLOCK, 2 * size, dtype=dtype)
    query = 3 * normal(len(seq_lens) * nodes, _HEADS, size, dtype=dtype)
    sees, ancestors = random_tree(nodes)
    output = decode_attention(
        *(query.to(device), cache.to(device), table.int().to(device), ints(seq_lens, device)),
        *(nodes, size**-0.5),
        window=window,
        ancestors=ancestors.repeat(len(seq_lens)).to(device) if tree else None,
    )
    sees = sees if tree else torch.ones_like(sees).tril()
    for blocks, length, rows, actual in zip(
        table, seq_lens, query.split(nodes), output.cpu().split(nodes), strict=True
    ):
        keys, values = cache[blocks].transpose(1, 2).flatten(0, 1)[:length].chunk(2, 2)
        expect_close(actual, attend_by_tree(rows, keys, values, sees, window), atol=0.03)


@check(f"{TREES} and the fused target pass, and silently", NO_TREES)
def chains_and_trees(device: torch.device) -> None:
    for dtype, size, nodes, tree, window in (
        (torch.bfloat16, 64, 1, False, None),
        (torch.float16, 128, 4, False, 20),
        (torch.bfloat16, 128, 16, True, None),
        (torch.bfloat16, 256, 12, True, 6),
    ):
        with case(f"{dtype}, head size {size}, {nodes} tokens, tree: {tree}, window {window}"):
            _check_batch(device, dtype, size, nodes, tree, window)
