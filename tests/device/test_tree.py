"""Draft trees, with lookup's branches, on a model whose second layer has a sliding window."""

from functools import partial

import pytest

from tests.device.kit import checks, conditions, lean, scenarios, settings, trees
from tests.device.kit.checks import MANAGERS
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

SETUP = Setup(
    Recipe("qwen2", "eagle", heads=4, kv_heads=2, head_size=64, window=24),
    k=3,
    arguments={
        **settings.ARGUMENTS,
        "max_num_seqs": 3,
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": [1, 3],
            "prefill_cudagraph_capture_token_sizes": [16, 128],
        },
    },
    speculation={"tree_nodes": 9, "lookup": True},
)
# A sampled token is seldom the drafter's first guess, so these often take a side branch.
HOT = {"temperature": 1.0, "top_k": 3}


def check(engine, asks, *during, **how):
    """With lookup kept out of the chain, so that every draft of the chain can be judged."""
    return trees.check(engine, asks, lean.head_only, *during, **how)


def hot(length, tokens, **more):
    return Ask(prompt(length), tokens, sampling=HOT | {"seed": length} | more)


def tokens_of(run):
    return [reply.tokens for reply in run.replies]


def test_the_table_says_which_trees_there_are(engine):
    assert "draft trees: 9 nodes, for up to 3 requests" in engine.log.read_text()


def test_replies_are_those_of_chains_across_a_block_edge_and_the_window(engine):
    asks = [hot(engine.block_size - 10, 26), hot(20, 20), Ask(prompt(5), 14, start=4)]
    run = check(engine, asks, conditions.lagging_device)
    assert len(run.notes["side_paths"]) >= 4
    chains = engine.check(asks, lean.head_only, conditions.managers_only, steady=[MANAGERS])
    assert tokens_of(run) == tokens_of(chains)
    assert len(run.rounds) < len(chains.rounds)


def test_settings_follow_each_nodes_own_path(engine):
    few = {"allowed_token_ids": list(range(10, 15))}
    asks = [
        hot(4, 18, frequency_penalty=0.6, presence_penalty=0.5, **few),
        hot(30, 18, repetition_penalty=1.6, min_p=0.05),
        hot(6, 18, logprobs=2),
    ]
    run = check(engine, asks)
    assert run.notes["side_paths"]
    settings.check_logprobs(engine, run.replies[2], 2)
    chains = engine.check(asks, lean.head_only, conditions.managers_only, steady=[MANAGERS])
    assert tokens_of(run) == tokens_of(chains)


def test_lookup_is_a_branch_beside_the_drafters_guess(engine):
    """The drafter cannot know of the bias, or of the word that breaks the loop."""
    a, b = settings.encode("A") + settings.encode("B")
    sampling = {"logit_bias": {a: 90.0, b: 60.0}, "bad_words": ["AAA"]}
    run = check(engine, [Ask(prompt(4), 24, sampling=sampling)])
    assert run.replies[0].tokens == [a, a, b] * 8
    assert sum(from_lookup for _, from_lookup in run.notes["side_paths"]) >= 3


@pytest.mark.extended
def test_a_grammar_and_the_length_limit_get_chains(engine):
    run = check(engine, [Ask(prompt(4), 30), Ask(prompt(5), 40, start=4, sampling=settings.JSON)])
    settings.check_json(run.replies[1])
    assert run.notes["trees"][0] and not run.notes["trees"][1]
    run = check(engine, [hot(engine.max_model_len - 80, 80)])
    assert 0 < max(run.notes["trees"][0]) < engine.max_model_len - 64


def test_preemption(engine):
    asks = [hot(engine.block_size - 8 - i, 16) for i in range(3)]
    blocks = 10 if engine.device.kind == "npu" else 18
    assert check(engine, asks, partial(conditions.free_blocks, blocks)).preemptions


@pytest.mark.extended  # Other tests find the same sampled tokens with trees as with chains.
def test_samples_follow_the_targets_distribution(engine):
    asks = [Ask(prompt(4, i), 32, sampling=scenarios.SETTINGS[i] | {"seed": i}) for i in range(3)]
    checks.check_distribution(engine.models, check(engine, asks, judge_nodes=False).replies)


@pytest.mark.parametrize("fault", [trees.wrong_mask_bit, trees.missed_move])
def test_a_planted_fault_is_caught(engine, fault):
    with pytest.raises(AssertionError, match="wrong (text|drafts|nodes)"):
        check(engine, [hot(4, 24), hot(7, 24)], fault)
