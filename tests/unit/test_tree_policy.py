"""When the policy takes a tree, and what steps with a prompt do to its depth."""

import random
from types import SimpleNamespace

import pytest

from tests.unit.test_depth_policy import GOOD, pad_round, table
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.errors import AccelError
from vllm_accel.round.shape import RoundShape
from vllm_accel.scheduling.costs import CostModel, Load
from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.prompts import PromptRate
from vllm_accel.scheduling.shape import DraftShape
from vllm_accel.scheduling.trees import LOOKUP_FIRST_GUESS, TreeGain
from vllm_accel.target.trial import Verdict
from vllm_accel.worker.v2.tree_support import _why_too_dear

TREES = [DraftShape(7, nodes) for nodes in (15, 31, 63)]


def settled_policy(tree_seconds=lambda requests, nodes: pad_round(requests, 7)):
    trees = {tree: [(rows, tree_seconds(rows, tree.nodes)) for rows in (1, 2, 4)] for tree in TREES}
    policy = DepthPolicy(7, table() | trees)
    reached = [round(1000 * rate) for rate in (1, *GOOD, 0)]
    policy.acceptance.observe({(7, n): reached[n] - reached[n + 1] for n in range(8)})
    return policy


def test_a_free_tree_is_taken_only_where_it_may_be_and_fits():
    assert settled_policy().choose(Load(1, 256), trees=True).nodes == 63
    assert settled_policy().choose(Load(1, 256), trees=False).nodes <= 7
    assert settled_policy().choose(Load(5, 256), trees=True).nodes <= 7


def test_a_tree_that_costs_more_than_it_gains_is_not_taken():
    policy = settled_policy(lambda requests, nodes: 1.5 * pad_round(requests, 7))
    assert policy.choose(Load(1, 256), trees=True).nodes <= 7


@pytest.mark.parametrize(("cost", "tried"), [(1.05, True), (1.2, False)])
def test_lookup_with_no_table_tries_only_a_tree_that_is_nearly_free(cost, tried):
    def policy():
        return settled_policy(lambda requests, nodes: cost * pad_round(requests, 7))

    with_drafter, lookup_alone = policy(), policy()
    lookup_alone.tree_gain.first_guess = LOOKUP_FIRST_GUESS
    assert with_drafter.choose(Load(1, 256), trees=True).nodes > 7
    assert (lookup_alone.choose(Load(1, 256), trees=True).nodes > 7) == tried


def test_no_tree_is_tried_where_nothing_is_accepted():
    policy = settled_policy(lambda requests, nodes: 1.1 * pad_round(requests, 0))
    for _ in range(50):
        policy.acceptance.observe({(7, 0): 1000})
    assert policy.choose(Load(1, 256), trees=True).nodes == 0


def test_trees_that_gain_nothing_are_given_up_and_later_tried_again():
    policy = settled_policy(lambda requests, nodes: 1.1 * pad_round(requests, 7))
    choices = []
    for _ in range(20_000):
        choices.append(drafts := policy.choose(Load(1, 256), trees=True))
        seconds = policy.costs.seconds_by_shape(Load(1, 256))[drafts]
        policy.costs.observe(Load(1, 256), drafts, seconds)
        if drafts.is_tree:
            policy.tree_gain.observe(drafts, 3, 3)
    trees = [drafts.is_tree for drafts in choices]
    assert trees[0] and any(trees[1000:]) and sum(trees) < 0.01 * len(trees)


@pytest.mark.parametrize("seed", range(5))
def test_the_gain_follows_what_was_measured_and_grows_with_the_size(seed):
    rng, gain = random.Random(seed), TreeGain()
    tree, chance = rng.choice(TREES), rng.random()
    for _ in range(3000):
        gain.fade()
        gain.observe(tree, 2 + (rng.random() < chance), 2)
    assert gain.ratio(tree) == pytest.approx(1 + chance / 2, abs=0.02)
    small, medium, large = map(gain.ratio, TREES)
    assert 1 == gain.ratio(DraftShape.chain(7)) < small < medium < large


@pytest.mark.parametrize("seed", range(5))
def test_deeper_rounds_fall_on_prompts_more_often(seed):
    rng, rate = random.Random(seed), PromptRate()
    period, tokens = rng.randint(3, 10), rng.uniform(1, 4)
    for step in range(2000):
        rate.observe(step % period == 0, tokens)
    assert rate.share(tokens) == pytest.approx(1 / period, rel=0.05)
    assert rate.share(2 * tokens) == pytest.approx(2 / period, rel=0.05)
    assert rate.share(100 * tokens) == 1


def test_beside_a_prompt_only_a_round_bound_by_memory_costs_less():
    costs = CostModel(table())
    assert costs.saved_beside_a_prompt(1, 3) == pytest.approx(4.8e-3, rel=0.05)
    assert costs.saved_beside_a_prompt(128, 7) < 0.2e-3


def test_frequent_prompts_make_the_depth_shallower():
    idle, busy = settled_policy(), settled_policy()
    for _ in range(500):
        busy.prompt_rate.observe(True, 2.0)
    assert 0 < busy.choose(Load(32, 256)).depth < idle.choose(Load(32, 256)).depth


def test_a_full_batch_shares_its_measurements_with_one_request_fewer():
    assert Load(64, 900).cell == Load(63, 900).cell != Load(65, 900).cell


@pytest.mark.parametrize("nodes", [-1, 64, 1.5, "many", True])
def test_a_wrong_tree_size_is_refused_by_name(nodes):
    with pytest.raises(AccelError, match="tree_nodes"):
        SpeculationOptions.parse({"tree_nodes": nodes}, {})


@pytest.mark.parametrize(
    ("chain_ms", "tree_ms", "pays"),
    [(4.1, 4.4, True), (1.4, 1.45, False), (3.0, 4.5, False)],
    ids=["a long dense pass", "a short pass", "experts"],
)
def test_trees_are_captured_only_for_a_pass_that_is_long_and_grows_little(chain_ms, tree_ms, pays):
    def why_not(verdicts, **options):
        config = SimpleNamespace(additional_config=SpeculationOptions(**options).added_to({}))
        runner = SimpleNamespace(
            vllm_config=config, fused_target=SimpleNamespace(verdicts=verdicts)
        )
        return _why_too_dear(runner, RoundShape(1, TREES[0]))

    verdicts = {
        (1, 8): Verdict(True, 0, stock_seconds=0.1, fused_seconds=chain_ms / 1000),
        (1, 16): Verdict(False, 0, stock_seconds=tree_ms / 1000, fused_seconds=0),
    }
    assert (why_not(verdicts) is None) == pays
    assert why_not(verdicts, tree_nodes=15) is None and why_not({}) is None
