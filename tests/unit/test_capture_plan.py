from dataclasses import replace
from itertools import pairwise
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.compilation import plan as planning
from vllm_accel.compilation.plan import ACTIVATION_BUDGET_BYTES, Workload, plan_capture, size_grid
from vllm_accel.config.options import MAX_VERIFIED_TOKENS
from vllm_accel.errors import AccelError

seeded = settings(derandomize=True, deadline=None, max_examples=100)
LLAMA_8B_BYTES = 2 * (3 * 14336 + 8 * 4096) + 32 * 32 * 128 * 4


def workload(max_requests, query_lens, bytes_per_token=1000, pieces=35):
    return Workload(max_requests, 16384, query_lens, bytes_per_token, pieces)


@seeded
@given(st.integers(1, 20000), st.sampled_from([1, 2, 4, 8]))
def test_a_grid_ends_at_its_limit_and_bounds_padding(limit, density):
    sizes = size_grid(limit, density)
    assert sizes[0] == 1 and sizes[-1] == limit
    assert all(0 < high - low <= max(1, low / density) for low, high in pairwise(sizes))


@seeded
@given(st.integers(1, 1024), st.integers(0, 7))
def test_the_full_batch_has_a_graph_and_room_for_a_prompt(max_requests, k):
    plan = plan_capture(workload(max_requests, (k + 1,)))
    assert plan.decode_requests[-1] == max_requests
    assert plan.mixed_tokens[-1] > max_requests * (k + 1)


@seeded
@given(st.integers(1, 1024), st.integers(0, 7), st.sampled_from([1000, LLAMA_8B_BYTES, 1 << 21]))
def test_long_prompts_get_graphs_with_little_padding_within_the_budget(max_requests, k, size):
    load = workload(max_requests, (k + 1,), size)
    usual, sizes = plan_capture(load), plan_capture(replace(load, long_prompts=True)).mixed_tokens
    affordable = ACTIVATION_BUDGET_BYTES // size
    assert max(usual.mixed_tokens[-1], min(2048, affordable)) == sizes[-1] <= affordable
    assert all(0 < high - low <= 64 for low, high in pairwise(sizes) if high <= 2048)


def test_memory_caps_the_widest_graph():
    plan = plan_capture(workload(1024, (8,), LLAMA_8B_BYTES))
    assert 2048 <= plan.decode_requests[-1] * 8 <= ACTIVATION_BUDGET_BYTES // LLAMA_8B_BYTES
    assert plan.mixed_tokens[-1] <= ACTIVATION_BUDGET_BYTES // LLAMA_8B_BYTES


def test_with_several_depths_every_batch_can_decode_but_wide_ones_draft_less():
    plan = plan_capture(workload(2048, (1, 2, 4, 8)))
    assert plan.decode_requests[-1] == plan.max_decode_tokens == 2048
    assert plan_capture(workload(256, (1, 2, 4, 8))).max_decode_tokens == MAX_VERIFIED_TOKENS


@seeded
@given(st.integers(1, 1024), st.integers(2, 100))
def test_a_graph_limit_thins_the_plan_but_keeps_its_reach(max_requests, layers):
    load = workload(max_requests, (4,), pieces=layers)
    free, limited = plan_capture(load), plan_capture(load, max_graphs=1800)
    assert limited.num_graphs(load) <= 1800
    assert limited.decode_requests[-1] == free.decode_requests[-1]
    assert limited.mixed_tokens[-1] == free.mixed_tokens[-1]


@settings(seeded, max_examples=300)
@given(
    st.integers(1, 2048),
    st.sampled_from([(1,), (4,), (17,), (1, 2, 3, 4, 6, 8), (1, 2, 3, 4, 6, 8, 12, 17)]),
    st.integers(2, 126),
    st.integers(300, 1800),
    st.integers(8, 12),
)
def test_a_default_plan_always_fits_and_says_what_it_gave_up(
    max_requests, query_lens, layers, max_graphs, graphs_per_size
):
    load = workload(max_requests, query_lens, pieces=layers + 3)
    with patch.object(planning, "GRAPHS_PER_DECODE_SIZE", graphs_per_size):
        best, plan = plan_capture(load), plan_capture(load, max_graphs)
        assert plan.num_graphs(load) <= max_graphs
    assert all(3 * (high - low - 1) < high for low, high in pairwise([0, *plan.decode_requests]))

    def reach(plan):
        return plan.decode_requests[-1], plan.max_decode_tokens, max(plan.mixed_tokens, default=0)

    assert bool(plan.downgrade) == (reach(plan) != reach(best))
    if plan.mixed_tokens:  # no decode batch loses its graph while a mixed one has any
        assert reach(plan)[:2] == reach(best)[:2]


def test_the_count_of_decode_shapes_is_vllms():
    from vllm.config.compilation import decode_cudagraph_capture_shapes

    load = workload(256, (1, 2, 3, 4, 6, 8), pieces=0)
    plan = plan_capture(load)
    shapes = decode_cudagraph_capture_shapes(
        plan.decode_requests, dict.fromkeys(load.query_lens, 256), plan.max_decode_tokens
    )
    assert plan.num_graphs(load) == len(shapes) * planning.GRAPHS_PER_DECODE_SIZE


def test_given_sizes_win():
    plan = plan_capture(workload(64, (4,)), decode_requests=[3, 5], mixed_tokens=[7])
    assert (plan.decode_requests, plan.mixed_tokens) == ([3, 5], [7])


def test_sizes_beyond_the_device_are_refused_with_the_cure():
    with pytest.raises(AccelError, match="holds 1800.*FULL_DECODE_ONLY"):
        plan_capture(workload(64, (4,)), max_graphs=1800, mixed_tokens=list(range(1, 100)))
