"""What `method: auto` ships: draft trees from a lean EAGLE-3 drafter, with lookup."""

from functools import partial
from unittest.mock import patch

import pytest

from tests.device.kit import conditions, lean, lookup, trees
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE, Recipe

pytestmark = pytest.mark.extended
SETUP = Setup(
    Recipe("qwen3", "eagle3", heads=24, kv_heads=8, head_size=64, hidden_size=240, draft_heads=40),
    k=3,
    arguments={
        "max_num_seqs": 3,
        # A wider pass would take the layers' original weights, which the reference does not.
        "max_num_batched_tokens": 64,
        "compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 3]},
    },
    speculation={"tree_nodes": 20, "lean_drafter": True, "lookup": True},
    auto=True,
    at_start=(lean.small_blocks, lookup.heads_kept),
)


@pytest.fixture(autouse=True)
def rounded_drafter(engine):
    reference = lean.LeanReference(engine.models.drafter, engine.facts["blocks"], engine.device)
    with patch.object(engine.models, "drafter", reference):
        yield


def check(engine, asks, script=(20,), *during):
    """The drafter's chains and nodes are judged by the reference, and lookup's by its rule."""
    choices = partial(trees.scripted_choices, script) if script else conditions.depth_policy
    run = trees.check(engine, asks, choices, lookup.heads_noted, *during)
    run.notes["by_source"] = lookup.check_drafts(run, VOCAB_SIZE)
    return run


def hot(length, tokens):
    return Ask(prompt(length), tokens, sampling={"temperature": 1.0, "top_k": 3, "seed": length})


def test_the_table_lists_each_size(engine):
    assert "draft trees: 15/20 nodes, for up to 3 requests" in engine.log.read_text()


def test_lookup_overrules_the_chain_and_is_a_branch_of_the_tree(engine):
    """The drafter cannot know of the bias."""
    run = check(engine, [Ask(prompt(4), 20, sampling={"logit_bias": {7: 100.0}}), hot(6, 16)])
    assert run.notes["by_source"]["lookup", "accepted"] >= 6
    assert any(from_lookup for _, from_lookup in run.notes["side_paths"])


def test_a_drafter_that_is_slightly_wrong_is_caught(engine):
    with pytest.raises(AssertionError, match="wrong (drafts|nodes)"):
        check(engine, [hot(4, 16), hot(6, 16)], (20,), lean.stale_copy)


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
