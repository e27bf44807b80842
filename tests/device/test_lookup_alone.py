"""`method: auto` on a model with no drafter."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from tests.device.kit import conditions, successors
from tests.device.kit.checks import ROUND
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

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
    at_start=(successors.built_whole,),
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
def test_drafts_are_copies_or_successors_at_changing_depths(engine, path, steady):
    asks = [
        Ask(prompt(5), 28, sampling=FEW),
        Ask(prompt(6) * 2, 12),
        Ask(prompt(3), 16, start=3, sampling=FEW | {"temperature": 0.7, "seed": 1}),
    ]
    asks = [replace(ask, cache_salt=f"{index} {steady}") for index, ask in enumerate(asks)]
    depths = partial(conditions.scripted_depths, [3, 3, 3, 3, 0, 0, 1, 3, 3, 2, 2])
    run = engine.check(asks, depths, *path, steady=steady)
    table = engine.facts["successors"]
    for reply in run.replies:
        for round_ in reply.rounds:
            if round_.known <= len(reply.sequence):
                expected = successors.chain(
                    reply.sequence[: round_.known], len(round_.drafts), table
                )
                assert round_.drafts == expected, f"{reply}: {round_}"
    assert 0 < run.acceptance < 1
    assert path or set(run.fallbacks) == {"prefill"}, run.fallbacks


def test_the_table_is_what_the_model_says_after_each_token(engine):
    successors.check_is_the_models(engine)


def test_no_request_changes_the_table_and_the_next_start_reads_it(engine):
    run = engine.check([Ask(prompt(6), 12)], successors.filled_again)
    assert run.notes["successors"] == run.notes["filled again"] == engine.facts["successors"]
    assert run.notes["status"].startswith("on, read from")
    assert "successors: on, built from the model" in engine.log.read_text()


def test_a_start_that_runs_out_of_time_leaves_the_rest_to_the_next(engine):
    run = engine.check([Ask(prompt(6), 4)], successors.built_in_turns)
    first, *_, last = run.notes["statuses"]
    assert "the next start adds more" in first and last.startswith("on, extended")
    assert run.notes["successors"] == engine.facts["successors"]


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
