"""Draft trees from a lean DFlash drafter under `auto`, with lookup's branches.

The target is in fp16, so the drafter stays in bf16 and shares an LM head of another type.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.device.kit import block_scenarios, lean, trees
from tests.device.kit.block_scenarios import BlockDrafting
from tests.device.kit.records import Ask, prompt

pytestmark = pytest.mark.extended
NODES = 15
BF16 = block_scenarios.setup_of(
    "dflash", speculation={"lean_drafter": True, "lookup": True, "tree_nodes": NODES}
)
SETUP = replace(BF16, arguments=BF16.arguments | {"dtype": "float16"})


def hot(length, tokens):
    return Ask(prompt(length), tokens, sampling={"temperature": 1.0, "top_k": 3, "seed": length})


def dtypes_noted(host):
    model = host.runner.speculator.model
    host.notes["dtypes"] = model.model.fc.weight.dtype, model.lm_head.weight.dtype
    return nullcontext()


class TestTrees:
    check = BlockDrafting.check

    @pytest.mark.parametrize("requests", [1, 3], ids=["lean LM head", "vLLM's LM head"])
    def test_the_chain_is_the_drafters_and_side_branches_are_accepted(
        self, engine, check, requests
    ):
        asks = [hot(4 + index, 24) for index in range(requests)]
        choices = partial(trees.scripted_choices, (NODES, NODES, NODES, NODES, 2))
        run = trees.check(engine, asks, lean.head_only, choices, dtypes_noted, judge_nodes=False)
        assert run.notes["dtypes"] == (torch.bfloat16, torch.float16)
        assert run.notes["side_paths"]
        for tree in run.notes["trees"][0].values():
            paths = [tuple(tree.path(node)) for node in tree.nodes() if not tree.from_lookup(node)]
            assert len(set(paths)) == len(paths) and len(tree.nodes()) == NODES
