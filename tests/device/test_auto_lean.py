"""`method: auto` with everything on: the lean drafter and lookup."""

from functools import partial
from unittest.mock import patch

import pytest

from tests.device.kit import checks, conditions, lean, lookup, scenarios
from tests.device.kit.checks import EAGER_DRAFTER
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE, Recipe

SETUP = Setup(
    Recipe("qwen2", "eagle", heads=2, kv_heads=1, head_size=128, hidden_size=256),
    k=3,
    # A wider pass would take the layers' original weights, which the reference does not.
    arguments={"max_num_seqs": 4, "max_num_batched_tokens": 32},
    speculation={"lean_drafter": True, "lookup": True},
    auto=True,
    warm_up=True,
    at_start=(lean.small_blocks, lookup.heads_kept),
)


@pytest.fixture(scope="module")
def reference(engine):
    return lean.LeanReference(engine.models.drafter, engine.facts["blocks"], engine.device)


@pytest.fixture
def check_head(engine, reference):
    """`engine.check` with lookup silent, and every draft judged by the lean reference."""
    with patch.object(engine.models, "drafter", reference):
        yield lambda asks, *during, **how: engine.check(asks, lean.head_only, *during, **how)


def test_the_log_says_what_was_quantised(engine):
    said = "quantised 5 of 5 linear layers and the LM head (all 512 rows)"
    assert said in engine.log.read_text()


@scenarios.both_paths
def test_drafts_as_the_batch_changes_and_crosses_a_block_edge(engine, check_head, path, steady):
    asks = scenarios.one_and_four(engine.block_size)
    check_head(asks, partial(conditions.chunks_of, 32), *path, steady=steady)


def test_the_eager_drafter_agrees(check_head):
    asks = [Ask(prompt(3), 12), Ask(prompt(8), 12)]
    eager = check_head(asks, conditions.eager_drafter, steady=[EAGER_DRAFTER])
    checks.check_same_rounds(eager, check_head(asks))


@scenarios.both_paths_if_extended
def test_pad_requests_write_nothing(check_head, path, steady):
    run = check_head(scenarios.drain_and_refill(4), conditions.guarded_cache, *path, steady=steady)
    assert not run.notes["stray_writes"]


def test_drafts_follow_the_depth(check_head):
    depths = partial(conditions.scripted_depths, [3, 3, 3, 0, 0, 2, 2, 2, 1, 1])
    check_head([Ask(prompt(4), 24), Ask(prompt(9), 20)], depths)


@pytest.mark.extended  # test_server.py bounds the lean drafter's loss on a trained head.
def test_acceptance_stays_close_to_the_full_drafters(engine, reference, check_head):
    tokens = 32 if engine.device.simulated else 160
    run = check_head([Ask(prompt(12, seed), tokens) for seed in range(4)])
    ours = full = 0
    for reply in run.replies:
        sequence = reply.sequence
        rounds = [r for r in reply.rounds if r.known < len(sequence)]
        logits = reference.full.draft_logits(sequence, engine.models.forward(reply)[1], rounds)
        for round_, best in zip(rounds, logits[:, 0].argmax(1).tolist(), strict=True):
            ours += round_.accepted > 0
            full += best == sequence[round_.known]
    assert full > 10 and ours >= 0.8 * full, f"{ours} first drafts were right, against {full}"


def copy_timed_as_slower(host):
    """Graphs keep what they were captured with, so this needs the eager drafter."""
    return patch.object(host.runner.speculator.greedy_head, "max_drafts", 0)


def test_the_models_own_lm_head_serves_where_it_is_faster(engine, check_head, reference):
    asks = [Ask(prompt(3), 8), Ask(prompt(8), 8)]
    during = conditions.eager_drafter, lean.head_rows_noted
    assert 2 in check_head(asks, *during, steady=[EAGER_DRAFTER]).notes["head_rows"]
    # With a block for each token, the reference picks by exact logits.
    with patch.object(reference, "_blocks", [[token] for token in range(VOCAB_SIZE)]):
        run = check_head(asks, *during, copy_timed_as_slower, steady=[EAGER_DRAFTER])
    assert not run.notes["head_rows"]


def test_a_reload_refreshes_the_copies(check_head):
    check_head([Ask(prompt(5), 16)], lean.reloaded)


@pytest.fixture
def check_lookup(engine, reference):
    """`engine.check`, and lookup's rule for what it made of the drafts. Returns their counts."""

    def check(asks, *during, **how):
        with patch.object(engine.models, "drafter", reference):
            run = engine.check(asks, lookup.heads_noted, *during, **how)
        return lookup.check_rule(run, VOCAB_SIZE)

    return check


@scenarios.both_paths_if_extended
def test_lookup_follows_its_rule_through_chunks_depths_and_new_slots(
    check_head, check_lookup, path, steady
):
    """Each prompt shows a reply to its own ending. Three requests leave a pad row."""
    shown = check_head([Ask(prompt(9, seed), 14) for seed in range(3)])
    prompts = [2 * reply.sequence + reply.ask.prompt for reply in shown.replies]
    asks = [Ask(tokens, 20) for tokens in prompts] + [Ask(prompts[0][5:], 16, start=22)]
    depths = partial(conditions.scripted_depths, [3, 3, 3, 3, 0, 2, 2, 1, 1])
    counts = check_lookup(asks, depths, conditions.lagging_device, *path, steady=steady)
    print(counts)
    assert counts["lookup", "drafts"] > 0 and counts["head", "accepted"] > 0, counts


def test_lookup_drafts_a_loop_that_the_head_cannot_know(check_lookup):
    ask = Ask(prompt(4), 24, sampling={"logit_bias": {7: 100.0}})
    counts = check_lookup([ask])
    assert counts["lookup", "accepted"] == counts["lookup", "drafts"] >= 12, counts
