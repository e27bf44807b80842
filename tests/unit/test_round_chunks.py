from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.round.verify import LOGITS_BUDGET_BYTES, split_rows


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2048), st.integers(1000, 12_000_000))
def test_chunks_cover_the_batch_within_the_budget(rows, bytes_per_row):
    chunks = split_rows(rows, bytes_per_row)
    assert [row for chunk in chunks for row in chunk] == list(range(rows))
    assert all(len(chunk) * bytes_per_row <= LOGITS_BUDGET_BYTES for chunk in chunks)
    assert all(chunk.start % 4 == 0 for chunk in chunks)
    assert (len(chunks) - 1) * (LOGITS_BUDGET_BYTES - 4 * bytes_per_row) < rows * bytes_per_row
