"""Qwen3.5 as a user gets it: the lean drafter and lookup, a profiled cache, and a warm-up."""

from dataclasses import replace
from functools import partial

import pytest

from tests.device.kit import conditions, fused, lean, lookup, rank_lean, scenarios
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE

pytestmark = pytest.mark.extended
SETUP = replace(
    hybrid_setup(
        k=3,
        auto=True,
        multimodal=True,
        limit_mm_per_prompt={"image": 1, "video": 0},
        max_num_seqs=2,
        max_num_batched_tokens=32,
        compilation_config={"prefill_cudagraph_capture_token_sizes": [32]},
    ),
    speculation={"lean_drafter": True, "lookup": True},
    warm_up=True,
    profile_memory=True,
    at_start=(lookup.heads_kept, fused.unfused_drafter),
)


@scenarios.both_paths
def test_the_lean_head_drafts_across_a_block_edge(engine, path, steady):
    asks = [Ask(prompt(engine.block_size - 9), 24), Ask(prompt(3), 40, start=4)]
    with rank_lean.judged_as_lean(engine):
        run = engine.check(asks, lean.head_only, *path, steady=steady)
    assert run.acceptance > 0.15


def test_lookup_follows_its_rule_as_the_depth_changes(engine):
    """The random hybrid repeats nothing by itself, so one request is made to loop."""
    asks = [Ask(prompt(4), 24, sampling={"logit_bias": {7: 100.0}}), Ask(prompt(55), 20)]
    depths = partial(conditions.scripted_depths, [3, 3, 3, 3, 0, 2, 2, 1, 1])
    with rank_lean.judged_as_lean(engine):
        run = engine.check(asks, lookup.heads_noted, depths, conditions.lagging_device)
    counts = lookup.check_rule(run, VOCAB_SIZE)
    assert counts["lookup", "accepted"] > 0 and counts["head", "accepted"] > 0, counts


def test_a_prefix_hit_compiles_nothing(engine):
    shared = prompt(2 * engine.block_size + 3)
    steps = len(shared) // 32 + 12
    with rank_lean.judged_as_lean(engine):
        run = engine.check([Ask(shared, 6), Ask(shared, 6, start=steps)], lookup.heads_noted)
    assert run.replies[1].cached_tokens >= engine.block_size
