"""The kernel of lookup alone against its rule in plain Python. No engine."""

import random

import pytest
import torch

from tests.device.kit.lookup import copied
from tests.device.test_lookup_kernels import VOCAB_SIZE, Rig, repetitive, where  # noqa: F401


@pytest.mark.parametrize(("k", "depths"), [(3, (0,)), (4, (0, 1, 4)), (7, (2, 7))])
def test_drafts_and_trials_follow_the_rule_at_any_depth(where, k, depths):  # noqa: F811
    rng, width = random.Random(k), 70
    rig, text = Rig(where, 2, width, k), repetitive(rng, width, placeholders=10)
    expected, position = torch.zeros(2, k, dtype=torch.int64), 0
    known, sampled, rejected, verified, accepted = 10, 1, 0, 0, 0
    while True:
        depth = rng.choice(depths)
        rig.write(1, text[:known])
        rows = [(-1, 0, 0, [9] * k), (1, sampled, rejected, [9] * k)]
        guesses = copied(text[:known], k + 1, VOCAB_SIZE)
        assert rig.draft(rows, depth) == [[0] * k, guesses[:k]]
        if known + k + 1 > width:
            break
        right = [guess == token for guess, token in zip(guesses, text[known:], strict=False)]
        sampled = [*right[:depth], False].index(False) + 1
        for came in right[:sampled]:
            if position < k:
                expected[:, position] += torch.tensor([1, came])
            position = (position + 1) % (k + 1) if came else 0
        known, rejected = known + sampled, depth + 1 - sampled
        verified, accepted = verified + depth, accepted + sampled - 1
    assert expected[1, -1] > 0, "the text must let whole rounds be accepted"
    assert rig.lookup.copier.take_trials().tolist() == expected.tolist()
    assert not rig.lookup.copier.take_trials().any()
    assert rig.lookup.counts()["lookup"] == {"drafts": verified, "accepted": accepted}
