"""A server of Qwen3.5-MoE and its MTP head on two data-parallel ranks, which step together."""

import json
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest

from tests.device.kit import checks, conditions, lean, lookup, rank_lean, scenarios, scripted_server
from tests.device.kit.checks import EAGER, PIECEWISE, ROUND
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.rank_host import FEW_GRAPHS, SHORT_BLOCKS
from tests.device.kit.rank_server import RanksServer
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE

pytestmark = [pytest.mark.devices(2), pytest.mark.extended]
ARGUMENTS = FEW_GRAPHS | SHORT_BLOCKS | {"data_parallel_size": 2, "enable_expert_parallel": True}
ARGUMENTS["worker_cls"] = rank_lean.WORKER
# So a lone request is padded for the target and not for the drafter, and so is an idle rank.
WIDE_ONLY = {"decode_cudagraph_capture_request_sizes": [2]}
ARGUMENTS["compilation_config"] = FEW_GRAPHS["compilation_config"] | WIDE_ONLY
DEPTH = 3
# The ranks run dummy batches until they next compare notes, and that is every 16 steps by default.
DENSE = hybrid_setup(k=DEPTH, auto=True, dp_sync_interval=4, **ARGUMENTS)
SETUP = replace(
    DENSE,
    recipe=replace(DENSE.recipe, family="qwen3_5_moe_text", recurrent_layers=1),
    speculation=rank_lean.LEAN,
    on_cuda={"moe_backend": "triton"},
    warm_up=True,
)
AT_THE_CEILING = {1: [DEPTH], 2: [DEPTH]}
BESIDE_A_PROMPT = PIECEWISE | {"draft_decode": "full"}


class ENGINE(RanksServer):
    main_module = scripted_server.__name__

    def check(self, asks, *during, **how):
        """With lookup silent, so that every draft can be judged."""
        with rank_lean.judged_as_lean(self):
            return super().check(asks, lean.head_only, *during, **how)

    def start(self):
        self._script = self._folder / "depths.json"
        self._script.write_text(json.dumps(AT_THE_CEILING))
        self.environment[scripted_server.SCRIPT] = str(self._script)
        super().start()
        self._settle()

    @contextmanager
    def voting(self, script):
        """A rank with n requests votes for the depths `script[n]` in turn, or as `auto` would."""
        self._script.write_text(json.dumps(script))
        try:
            yield
        finally:
            self._script.write_text(json.dumps(AT_THE_CEILING))
        self._settle()

    def _settle(self):
        """The agreed depth outlasts a wave, so the next request is drafted for from its start."""
        self.post("/v1/completions", prompt=prompt(3), max_tokens=8, ignore_eos=True)


def test_an_idle_rank_follows_every_change_of_depth(engine):
    with engine.voting({1: [0, 2, 1, 3, 0, 3, 2, 0, 1]}):
        run = engine.check([Ask(prompt(4), 72)], places=[0])
    assert not run.notes["ranks"][1].run.steps
    assert {step.depth for step in run.steps if step.paths == ROUND} == {0, 1, 2, 3}


def test_the_busiest_rank_decides_the_depth(engine):
    asks = [Ask(prompt(4), 72), Ask(prompt(5), 28, start=5), Ask(prompt(6), 28, start=5)]
    with engine.voting({1: [3], 2: [1]}):
        run = engine.check(asks, steady=[ROUND, BESIDE_A_PROMPT], places=[0, 1, 1])
    for seen in run.notes["ranks"]:
        assert 1 in {step.depth for step in seen.run.steps if step.paths == ROUND}
    light = run.notes["ranks"][0].run
    assert {(step.requests, step.depth) for step in light.steps} == {(1, 3), (1, 1)}


def test_ranks_that_choose_by_their_own_clocks_agree(engine):
    asks = [Ask(prompt(4), 32), Ask(prompt(5), 12, start=2), Ask(prompt(6), 12, start=2)]
    with engine.voting({}), patch.object(checks, "_path_faults", lambda *_: []):
        engine.check(asks, places=[0, 1, 1])  # Any depth may be chosen, so any path is right.


def test_an_idle_rank_follows_one_request_to_max_model_len(engine):
    run = engine.check([Ask(prompt(engine.max_model_len - 14), 14)], places=[0])
    busy, idle = run.notes["ranks"]
    assert (busy.device, idle.device) == (0, 1)
    assert not idle.run.steps
    assert {step.depth for step in run.steps} == {DEPTH}
    assert idle.passes["draft_prefill", "piecewise"] >= busy.passes["draft_prefill", "piecewise"]
    assert idle.passes["draft_decode", "full"] >= busy.passes["round", "full"] > 0
    assert {mode for _, mode in idle.passes} == {"piecewise", "full"}


def test_a_decoding_rank_follows_the_others_prompt_and_wider_batch(engine):
    asks = [Ask(prompt(4), 28), Ask(prompt(33 + DEPTH), 8, start=3), Ask(prompt(2), 8, start=3)]
    run = engine.check(asks, steady=[ROUND, BESIDE_A_PROMPT], places=[1, 0, 0])
    assert run.acceptance > 0


@contextmanager
def no_decode_graphs(host):
    """As for a batch beyond the widest of them.

    Ranks may enter this a step apart. That does no harm, as both kinds of graph have 8 tokens.
    """
    with (
        patch.object(host.runner.cudagraph_manager, "_decode_descs", {}),
        patch.object(host.runner.speculator.prefill_cudagraph_manager, "_decode_descs", {}),
    ):
        yield


def test_an_idle_rank_pads_its_way_into_a_mixed_graph(engine):
    engine.check([Ask(prompt(5), 6)], no_decode_graphs, steady=[BESIDE_A_PROMPT])


def no_graphs_on_the_second_rank(host):
    first = host.runner.dp_rank == 0
    return patch.object(host.runner.cudagraph_manager, "_graphs_captured", first)


def test_when_one_rank_has_no_graph_all_run_eagerly_and_unpadded(engine):
    asks = [Ask(prompt(3), 8), Ask(prompt(9), 8), Ask(prompt(6), 8)]
    eager = EAGER | {"draft_decode": "full"}  # a batch of one token a request is agreed on anew
    with patch.object(engine, "setup", replace(engine.setup, mixed=eager)):
        engine.check(asks, no_graphs_on_the_second_rank, steady=[eager], places=[0, 0, 1])


@pytest.mark.only_on("simulator")
def test_a_steady_step_has_one_wait(engine):
    run = engine.check([Ask(prompt(4), 12)], conditions.counted_steps, places=[0])
    counts = run.notes["ranks"][0].run.notes["counts"]
    assert all(counted.replays == 4 for counted in counts[1:]), counts
    # Another thread awaits the output's copy, and is counted too.
    assert sum(counted.host_waits for counted in counts[1:]) <= 2 * len(counts[1:]) + 1, counts
    assert run.host_waits <= len(run.steps)


def test_lookup_drafts_a_loop_beside_an_idle_rank(engine):
    ask = Ask(prompt(4), 16, sampling={"logit_bias": {7: 100.0}})
    with rank_lean.judged_as_lean(engine):
        run = RanksServer.check(engine, [ask], lookup.heads_noted, places=[1])
    assert lookup.check_drafts(run, VOCAB_SIZE)["lookup", "accepted"] >= 6
    _, busy = run.notes["ranks"]
    assert busy.report["draft_sources"]["lookup"]["accepted"] >= 6


class TestScenarios(scenarios.Hybrid):
    """The ranks take turns to be idle."""


def test_the_server_fails_when_a_rank_dies(engine):
    """This ends the server, and so the module."""
    assert "died" in engine.kill_the_last_rank_mid_reply(), engine.tail()
