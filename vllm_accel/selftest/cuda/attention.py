"""Our decode attention, for chains and trees."""

import torch

from vllm_accel.backends.cuda.attention import decode_attention
from vllm_accel.selftest.common.trees import NO_TREES, TREES
from vllm_accel.selftest.compare import case, expect_close, ints, normal
from vllm_accel.selftest.cuda import reference
from vllm_accel.selftest.registry import check


def _check_batch(
    device: torch.device, dtype: torch.dtype, size: int, nodes: int, tree: bool, window: int | None
) -> None:
    seq_lens, scale = [nodes, 0, 70, 600], size**-0.5
    cache, table = reference.paged_cache(seq_lens, 2, size, 16, dtype)
    query = 3 * normal(len(seq_lens) * nodes, 6, size, dtype=dtype)
    sees = (reference.random_trees if tree else reference.chains)(len(seq_lens), nodes)
    output = decode_attention(
        query.to(device),
        cache.to(device),
        table.to(device),
        ints(seq_lens, device),
        nodes,
        scale,
        window=window,
        ancestors=reference.as_bits(sees).to(device) if tree else None,
    )
    expect_close(output, reference.attention(query, cache, table, seq_lens, sees, scale, window))


@check(f"{TREES}, and silently", NO_TREES)
def chains_and_trees(device: torch.device) -> None:
    for dtype, size, nodes, tree, window in (
        (torch.bfloat16, 64, 1, False, None),
        (torch.float16, 128, 4, False, 20),
        (torch.bfloat16, 128, 16, True, None),
    ):
        with case(f"{dtype}, head size {size}, {nodes} tokens, tree: {tree}, window {window}"):
            _check_batch(device, dtype, size, nodes, tree, window)
