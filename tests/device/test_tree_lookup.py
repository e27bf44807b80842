"""Draft trees with no drafter, under `auto`: further matches and successors are branches."""

from collections import defaultdict
from contextlib import contextmanager
from functools import partial

import pytest

from tests.device.kit import checks, successors, trees
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, Reply, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SIZES = {
    "decode_cudagraph_capture_request_sizes": [3],
    "prefill_cudagraph_capture_token_sizes": [32],
}
SETUP = Setup(
    Recipe("llama"),
    k=3,
    arguments={"max_num_seqs": 3, "compilation_config": SIZES},
    speculation={"tree_nodes": 9},
    auto=True,
    at_start=(successors.built_whole,),
)
ALWAYS_TREES = partial(trees.scripted_choices, (9,))
# A random model repeats itself only if it has few tokens to choose from.
COIN = {"allowed_token_ids": [3, 4], "temperature": 2.0}


def test_branches_are_earlier_text_or_successors_and_some_are_accepted(engine):
    asks = [Ask(prompt(4, seed), 32, sampling=COIN | {"seed": seed}) for seed in range(2)]
    run = trees.check(engine, asks, ALWAYS_TREES, judge_nodes=False)
    assert run.notes["side_paths"]
    table, sources = engine.facts["successors"], set()
    for index, reply in enumerate(run.replies):
        learnt = defaultdict(set)  # what the fp32 target likes after its earlier trees' nodes
        for known, tree in run.notes["trees"][index].items():
            text = reply.sequence[:known]
            pairs = set(zip(text, text[1:], strict=False))
            for node in tree.nodes():
                if node <= 3 or known > len(reply.sequence):
                    continue
                parent, token = tree.parents[node], tree.tokens[node]
                before = tree.tokens[parent] if parent else text[-1]
                if not tree.from_lookup(node):
                    assert token in (learnt.get(before) or table[before])
                    sources.add("own" if before in learnt else "shared")
                elif parent < 3:  # It leaves the chain here.
                    assert (before, token) in pairs
                    sources.add("lookup")
                assert parent >= 3 or token != tree.tokens[parent + 1]
            for node in (0, *tree.nodes()):
                path = text + tree.path(node)
                logits = engine.models.forward(Reply(Ask(path, 1)))[0][-1]
                near = logits >= logits.topk(8).values[-1] - checks.TIE_MARGIN * logits.std()
                learnt[path[-1]].update(near.nonzero()[:, 0].tolist())
    assert sources == {"own", "shared", "lookup"}


def test_a_request_drafts_the_same_trees_whatever_was_served_before_it(engine):
    def trees_of(seed):
        asks = [Ask(prompt(4, seed), 12, sampling=COIN | {"seed": seed})]
        return trees.check(engine, asks, ALWAYS_TREES, judge_nodes=False).notes["trees"][0]

    first, _, again = map(trees_of, (7, 8, 7))
    assert first and first == again


def test_no_draft_is_counted_as_a_drafters(engine):
    asks = [Ask(prompt(4), 24, sampling=COIN | {"seed": 5})]
    run = trees.check(engine, asks, ALWAYS_TREES, sources_noted, judge_nodes=False)
    assert run.notes["side_paths"] and run.notes["sources"]["head"]["drafts"] == 0


@contextmanager
def sources_noted(host):
    yield
    host.notes["sources"] = host.runner.lookup.counts()
