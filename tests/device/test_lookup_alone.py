"""`method: auto` on a model with no drafter."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from tests.device.kit import conditions
from tests.device.kit.checks import ROUND
from tests.device.kit.engine import Setup
from tests.device.kit.lookup import copied
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE, Recipe

pytestmark = pytest.mark.extended
K = 3
SETUP = Setup(
    Recipe("llama"),
    k=K,
    arguments={
        "max_num_seqs": 3,
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": [1, 3],
            "prefill_cudagraph_capture_token_sizes": [32, 128],
        },
    },
    speculation={"lookup_scope": "server"},
    auto=True,
    warm_up=True,
)
# A random model repeats itself only if it has few tokens to choose from.
FEW = {"allowed_token_ids": [3, 4]}


@contextmanager
def trials_noted(host):
    policy, reports = host.scheduler.auto.policy, host.notes.setdefault("trials", [])
    with patch.object(policy, "observe_trials", lambda *report: reports.append(report)):
        yield


@pytest.mark.parametrize(
    ("path", "steady"),
    [((), [ROUND]), ((conditions.managers_only,), [{"target": "full"}])],
    ids=["round", "managers"],
)
def test_drafts_are_copies_at_changing_depths(engine, path, steady):
    asks = [
        Ask(prompt(5), 28, sampling=FEW),
        Ask(prompt(6) * 2, 12),
        Ask(prompt(3), 16, start=3, sampling=FEW | {"temperature": 0.7, "seed": 1}),
    ]
    asks = [replace(ask, cache_salt=f"{index} {steady}") for index, ask in enumerate(asks)]
    depths = partial(conditions.scripted_depths, [3, 3, 3, 3, 0, 0, 1, 3, 3, 2, 2])
    run = engine.check(asks, depths, *path, steady=steady)
    for reply in run.replies:
        for round_ in reply.rounds:
            if round_.known <= len(reply.sequence):
                expected = copied(reply.sequence[: round_.known], len(round_.drafts), VOCAB_SIZE)
                assert round_.drafts == expected, f"{reply}: {round_}"
    assert 0 < run.acceptance < 1
    assert path or set(run.fallbacks) == {"prefill"}, run.fallbacks


def test_at_depth_0_the_scheduler_learns_what_drafts_would_gain(engine):
    depths = partial(conditions.scripted_depths, [0])
    asks = [Ask(prompt(4), 34, sampling={"allowed_token_ids": [3]})]
    run = engine.check(asks, depths, trials_noted, steady=[ROUND])
    assert not run.rounds
    # Eight steps hold two rounds of three right drafts and the target's own token.
    assert run.notes["trials"][-1] == ([2] * K, [2] * K, 8)


def test_an_earlier_reply_is_drafted_only_for_its_own_cache_salt(engine):
    def accepted(salt):
        seeded = {"temperature": 2.0, "seed": 0}  # the same reply each time, with no loop in it
        run = engine.check([Ask(prompt(7), 16, sampling=seeded, cache_salt=salt)])
        return sum(round_.accepted for round_ in run.rounds)

    alone = accepted("one")
    assert accepted("one") >= alone + 6
    assert accepted("another") == accepted(None) == alone
    assert accepted(None) >= alone + 6
