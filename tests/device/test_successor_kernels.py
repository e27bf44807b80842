"""The trees that grow from the table of successors, against their rule in plain Python."""

import math
from collections import Counter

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


def learn(own, device, logits, nodes, slots):
    own.learn(*(each.to(device) for each in (logits, torch.tensor(nodes), torch.tensor(slots))))


def test_a_request_learns_from_each_node_of_its_own_trees(where):  # noqa: F811
    from vllm_accel.drafters.successors.table import SuccessorTable

    torch.manual_seed(0)
    rig = Rig(where, 3, 16, DEPTH, vocab_size=1100)
    rig.lookup.successors = SuccessorTable(rig.history)
    own, expected = rig.lookup.successors.own, {0: {}, 1: {}, 2: {}}
    # 1030 has the slot of 6, and -1 is a missing node.
    for nodes in [5, 6, 5, -1], [1030, 5, 6, 7], [7, 5, 6, 1030]:
        logits = torch.full((12, 1100), -9.0)
        logits[:, 1020:1032] = 2 * torch.randn(12, 12)  # so that entries overlap, across blocks
        logits[4:8] = torch.nan
        learn(own, where, logits, nodes * 3, [2, -1, 0])
        for row, slot in (0, 2), (2, 0):
            firsts = {token % 1024: nodes.index(token) for token in nodes[::-1] if token >= 0}
            for place, node in firsts.items():
                best = logits[4 * row + node].topk(8)
                key, old = expected[slot].get(place, (None, {}))
                kept = 0.4 if key == nodes[node] else 0
                probs = Counter({token: kept * prob for token, prob in old.items()})
                for token, prob in zip(best.indices.tolist(), best.values.softmax(0), strict=True):
                    probs[token] += 0.7 * (1 - kept) * prob.item()
                expected[slot][place] = nodes[node], dict(probs.most_common(8))
    rig.lookup.add_request(0)
    expected[0].clear()

    keys, tokens, probs = (each.cpu() for each in (own.keys, own.tokens, own.probs))
    for slot, entries in expected.items():
        assert (keys[slot] >= 0).nonzero()[:, 0].tolist() == sorted(entries)
        for place, (key, entry) in entries.items():
            assert keys[slot, place] == key and tokens[slot, place].tolist() == list(entry)
            assert probs[slot, place].tolist() == pytest.approx(list(entry.values()), rel=1e-4)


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
    # Its own entry for the root takes the shared one's place. Another request's does not.
    for slot, token in (1, text[-1]), (0, chains[1][0]):
        logits = torch.tensor(random.normal(size=(1, VOCAB_SIZE)), dtype=torch.float32)
        learn(table.own, where, logits, [token], [slot])
        if slot == 1:
            best = logits[0].topk(NUM_SUCCESSORS)
            entries.tokens[token], entries.probs[token] = best.indices, 0.7 * best.values.softmax(0)
    grow_around(torch.tensor(chains).to(where), torch.tensor([-1, 1]).to(where), table, pool)
    probs = pool.scores.cpu()[1, :, : pool.half].exp().tolist()
    expected = levels(entries, text[-1], chains[1], points, pool.half, pool.max_parents)
    for level, nodes in enumerate(expected):
        reach, tokens, parents = map(list, zip(*nodes, strict=True))
        assert probs[level] == pytest.approx(reach + [0] * (pool.half - len(nodes)), rel=1e-4)
        assert pool.tokens.cpu()[1, level, : len(nodes)].tolist() == tokens
        assert pool.parents.cpu()[1, level, : len(nodes)].tolist() == parents
