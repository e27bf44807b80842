"""Draft trees under `method: auto`, from a lean EAGLE-3 drafter."""

from functools import partial
from unittest.mock import patch

import pytest

from tests.device.kit import checks, conditions, lean, trees
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SETUP = Setup(
    Recipe("qwen3", "eagle3", heads=24, kv_heads=8, head_size=64, hidden_size=240, draft_heads=40),
    k=3,
    arguments={
        "max_num_seqs": 3,
        "compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 3]},
    },
    speculation={"tree_nodes": 20, "lean_drafter": True, "lookup": True},
    auto=True,
    at_start=(trees.small_lm_head_blocks,),
)


def check(engine, asks, script=(20,)):
    """The lean drafter's nodes are not the fp32 drafter's, so only text and paths are judged."""
    with patch.multiple(checks, _draft_faults=lambda *_: [], _rate_faults=lambda _: []):
        choices = partial(trees.scripted_choices, script) if script else conditions.depth_policy
        return trees.check(engine, asks, choices, judge_nodes=False)


def hot(length, tokens):
    return Ask(prompt(length), tokens, sampling={"temperature": 1.0, "top_k": 3, "seed": length})


def test_the_table_lists_each_size(engine):
    assert "draft trees: 15/20 nodes, for up to 3 requests" in engine.log.read_text()


@pytest.mark.only_on("npu")
def test_the_chain_inside_a_tree_is_the_fp32_drafters(engine):
    """The margin allows for the NPU's 8-bit weights. A GPU's 4 bits would hide a wrong length."""
    asks, choices = [hot(4, 24), hot(6, 24)], partial(trees.scripted_choices, (20, 15))
    with patch.object(checks, "TIE_MARGIN", 0.15):
        run = trees.check(engine, asks, choices, lean.head_only, judge_nodes=False)
    assert run.notes["side_paths"]


def test_sizes_and_depths_change_within_requests(engine):
    run = check(engine, [hot(4, 40), hot(6, 40)], [20, 20, 15, 15, 3, 20, 0, 0, 15, 20, 1])
    assert {len(tree.tokens) - 1 for tree in run.notes["trees"][0].values()} == {15, 20}
    assert run.notes["side_paths"] and set(run.fallbacks) == {"prefill"}


def test_whatever_the_policy_chooses_is_replayed(engine):
    check(engine, [hot(4, 24), Ask(prompt(6), 12)], script=None)


def test_a_prefix_hit_reads_what_a_side_branch_wrote(engine):
    size = engine.block_size
    # With a drafter, vLLM computes the last block of a hit again. So the reply fills two.
    first = hot(size - 14, size + 18)
    run = check(engine, [first])
    assert any(known < size - 2 for known, _ in run.notes["side_paths"])
    second = Ask(run.replies[0].sequence, 10, start=len(run.steps) + 2)
    assert check(engine, [first, second]).replies[1].cached_tokens >= size
