"""The trees that grow from the table of successors, against their rule in plain Python."""

import math

import numpy as np
import pytest
import torch

from tests.device.test_lookup_kernels import VOCAB_SIZE, Rig, where  # noqa: F401

DEPTH = 3


def levels(entries, root, chain, points, half, max_parents):
    """Each level's (probability, token, parent): the chain's node, and then the likeliest."""
    above = [(1.0, root, 0)]
    for level, drafted in enumerate(chain):
        left = math.exp(-(points + (12 if level else 0)) / 24) if points else 1.0
        own, others = 1 - left, []
        for parent, (reach, before, _) in enumerate(above[:max_parents]):
            for token, prob in zip(entries.tokens[before], entries.probs[before], strict=True):
                share = float(prob) * (1 if parent else left)
                if (parent, token) == (0, drafted):
                    own += share
                elif share:
                    others.append((reach * share, token, parent))
        above = [(above[0][0] * max(own, 0.01), drafted, 0), *sorted(others)[::-1][: half - 1]]
        yield above


@pytest.mark.parametrize(
    ("text", "points"),
    [([1, 2, 3], 0), ([5, 6, 7, 8, 9, 5, 6], 14), ([1, VOCAB_SIZE - 1], 0)],
    ids=["no match", "a match", "no entry"],
)
def test_the_pool_holds_the_likeliest_paths_around_the_chain(where, text, points):  # noqa: F811
    from vllm_accel.drafters.successors.branches import grow_around
    from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS, Entries
    from vllm_accel.drafters.successors.table import SuccessorTable
    from vllm_accel.drafters.tree.pool import NodePool
    from vllm_accel.drafters.tree.storage import TreeStorage

    random, entries = np.random.default_rng(0), Entries.empty(VOCAB_SIZE)
    ids = np.tile(np.arange(VOCAB_SIZE), (VOCAB_SIZE - 1, 2, 1))
    tokens = random.permuted(ids, axis=2)[:, :, :NUM_SUCCESSORS]
    entries.extend(tokens, random.normal(size=tokens.shape))
    rig = Rig(where, 2, 16, DEPTH)
    table = rig.lookup.successors = SuccessorTable(rig.history)
    table.fill(entries)
    rig.write(1, text)
    chains = rig.draft([(-1, 0, 0, [0] * DEPTH), (1, 1, 0, [0] * DEPTH)], DEPTH)
    assert chains[1][0] == (7 if points else entries.tokens[text[-1], 0])

    pool = NodePool(TreeStorage(2, 64, where), rows=2, depth=DEPTH, max_nodes=31)
    grow_around(torch.tensor(chains).to(where), table, pool)
    probs = pool.scores.cpu()[1, :, : pool.half].exp().tolist()
    expected = levels(entries, text[-1], chains[1], points, pool.half, pool.max_parents)
    for level, nodes in enumerate(expected):
        reach, tokens, parents = map(list, zip(*nodes, strict=True))
        assert probs[level] == pytest.approx(reach + [0] * (pool.half - len(nodes)), rel=1e-4)
        assert pool.tokens.cpu()[1, level, : len(nodes)].tolist() == tokens
        assert pool.parents.cpu()[1, level, : len(nodes)].tolist() == parents
