"""Decode attention against fp32."""

from itertools import cycle

import pytest
import torch

from vllm_accel.backends.cuda.attention import decode_attention
from vllm_accel.selftest.cuda import reference

DTYPES = (torch.bfloat16, torch.float16)
# seq_lens, query_len, heads, kv_heads, head_size, block_size, window, tree
CASES = {
    "one token": ([700], 1, 4, 2, 64, 16, None, False),
    "more splits than a merge step": ([2300], 2, 2, 1, 32, 16, None, False),
    "uneven, with padding": ([5, 0, 450, 64, 65, 0], 5, 9, 3, 64, 16, None, False),
    "odd sizes": ([131, 3], 3, 7, 1, 80, 48, None, False),
    "window": ([300, 20, 104], 4, 2, 2, 32, 16, 100, False),
    "window inside the query": ([70, 8], 8, 2, 1, 32, 16, 3, False),
    "tree": ([200, 0, 13, 70], 13, 4, 2, 128, 16, None, True),
    "largest tree": ([64, 230], 64, 3, 1, 32, 32, None, True),
    "tree and window": ([260, 90], 16, 2, 1, 32, 16, 70, True),
    "window inside the tree": ([150, 64], 64, 1, 1, 32, 16, 5, True),
}


@pytest.mark.parametrize(("case", "dtype"), list(zip(CASES, cycle(DTYPES))), ids=str)
def test_attention_matches_fp32(where, case, dtype):
    seq_lens, query_len, heads, kv_heads, head_size, block_size, window, tree = CASES[case]
    rows, scale = len(seq_lens), 2 * head_size**-0.5
    cache, table = reference.paged_cache(
        seq_lens, kv_heads, head_size, block_size, dtype, heads_first=dtype == torch.float16
    )
    # As in a model, the query is a slice of a wider tensor.
    wide = torch.randn(rows * query_len, heads + 2, head_size).to(dtype)
    sees = (reference.random_trees if tree else reference.chains)(rows, query_len)

    found = decode_attention(
        wide.to(where)[:, :heads],
        cache.to(where),
        table.to(where),
        torch.tensor(seq_lens, dtype=torch.int32, device=where),
        query_len,
        scale,
        window=window,
        ancestors=reference.as_bits(sees).to(where) if tree else None,
    )

    expected = reference.attention(wide[:, :heads], cache, table, seq_lens, sees, scale, window)
    reference.assert_near(found, expected, dtype)


def test_padding_that_sees_no_key_gives_zeros(where):
    cache, table = reference.paged_cache([4], 1, 32, 16, torch.float16)
    query = torch.randn(4, 2, 32).half()
    inputs = (query, cache, table, torch.tensor([4], dtype=torch.int32))
    nothing = torch.zeros(4, dtype=torch.int64, device=where)

    found = decode_attention(*(tensor.to(where) for tensor in inputs), 4, 1.0, ancestors=nothing)

    assert not found.any()
