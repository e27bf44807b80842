"""How prompts are split into passes over the latent cache."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.backends.npu.latent.passes import plan_passes

requests = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 90)), min_size=1, max_size=6)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(requests, st.integers(0, 2), st.integers(1, 100))
def test_each_query_sees_each_of_its_keys_once_within_the_budget(batch, first_row, max_keys):
    query_lens = [new for new, _ in batch]
    seq_lens = [new + cached for new, cached in batch]
    seen, last_causal = Counter(), None
    for step in plan_passes(query_lens, seq_lens, first_row, max_keys):
        rows = range(step.first_row, step.first_row + len(step.keys))
        assert step.tokens == slice(sum(query_lens[: rows.start]), sum(query_lens[: rows.stop]))
        entries, offsets = step.locate_keys(table_width=20, block_size=8)
        seen.update(zip(entries // 20, entries % 20 * 8 + offsets, strict=True))
        assert len(entries) <= max(max_keys, step.query_lens[0])
        last_causal = step if step.causal else last_causal
        assert step.tokens == last_causal.tokens
        for row, keys in zip(rows, step.keys, strict=True):
            cached = seq_lens[row] - query_lens[row]
            if step.causal:
                assert keys.start <= cached and keys.stop == seq_lens[row]
            else:
                assert 0 < keys.stop <= cached
    wanted = [(row, i) for row in range(first_row, len(batch)) for i in range(seq_lens[row])]
    assert seen == Counter(wanted)


def test_requests_that_fit_together_share_one_pass():
    (only,) = plan_passes([1, 20, 30], [500, 40, 60], first_row=1, max_keys=100)
    assert only.keys == [range(40), range(60)]
