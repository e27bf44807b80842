"""Qwen3.5 and its MTP head on two tensor-parallel ranks, under `method: auto` with all it has."""

import os
import signal
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from tests.device.kit import checks, conditions, lean, lookup, rank_lean, scenarios
from tests.device.kit.checks import ROUND
from tests.device.kit.engine import EngineError, hybrid_setup
from tests.device.kit.rank_host import FEW_GRAPHS, SHORT_BLOCKS, TensorParallelEngine
from tests.device.kit.records import Ask, prompt
from tests.device.kit.scenarios import ENDLESS, SETTINGS
from tests.device.kit.targets import VOCAB_SIZE

pytestmark = [pytest.mark.devices(2), pytest.mark.extended]
ARGUMENTS = FEW_GRAPHS | SHORT_BLOCKS | {"tensor_parallel_size": 2, "worker_cls": rank_lean.WORKER}
WHOLE = hybrid_setup(k=3, auto=True, **ARGUMENTS)
SETUP = replace(
    WHOLE,
    recipe=replace(WHOLE.recipe, recurrent_layers=1),
    speculation=rank_lean.LEAN,
    warm_up=True,
)


class ENGINE(TensorParallelEngine):
    def check(self, asks, *during, **how):
        """With lookup silent, so that every draft can be judged."""
        with rank_lean.judged_as_lean(self):
            return super().check(asks, lean.head_only, *during, **how)

    def check_with_lookup(self, asks, *during):
        """The drafter's drafts are judged by the reference, and lookup's by its rule."""
        with rank_lean.judged_as_lean(self):
            run = super().check(asks, lookup.heads_noted, *during)
        lookup.check_drafts(run, VOCAB_SIZE)
        return run

    def start(self):
        super().start()
        self.ranks = self.check([Ask(prompt(3), 6)]).notes["ranks"]


def test_each_rank_has_its_own_device(engine):
    assert [seen.device for seen in engine.ranks] == [0, 1]


@scenarios.both_paths
def test_text_and_drafts_as_the_depth_changes_and_slots_are_reused(engine, path, steady):
    script = [3, 3, 0, 0, 2, 2, 1, 1, 3, 3, 3, 3]
    asks = [
        Ask(prompt(7), ENDLESS, abort=len(script)),
        Ask(prompt(4), 5),
        Ask(prompt(3), 4, start=8, sampling=SETTINGS[1] | {"seed": 0}),
    ]
    run = engine.check(asks, partial(conditions.scripted_depths, script), *path, steady=steady)
    assert {step.depth for step in run.steps if step.steady} == {0, 1, 2, 3}
    accepted = [draft for round_ in run.rounds for draft in round_.drafts[: round_.accepted]]
    assert min(accepted) < VOCAB_SIZE // 2 <= max(accepted), "one rank's rows never won"


def test_ranks_draw_alike_without_a_seed(engine):
    """Only the first rank's tokens are heard, and the other's must be the same."""
    engine.check_with_lookup([Ask(prompt(4), 5, sampling={"temperature": 1.0})])


def second_rank_sums_wrongly(host):
    from vllm.distributed import get_tensor_model_parallel_rank

    from vllm_accel.simulator import collectives

    if get_tensor_model_parallel_rank() == 0:
        return nullcontext()
    reduce = collectives._reduce
    return patch.object(collectives, "_reduce", lambda *args: reduce(*args) * 1.25)


@pytest.mark.only_on("simulator")
def test_ranks_choose_alike_though_their_sums_differ(engine):
    """HCCL's ranks may round a sum differently, so no choice may come from ungathered values."""
    asks = [Ask(prompt(4), 10), Ask(prompt(5), 10, sampling={"temperature": 1.0})]
    with patch.object(checks, "check_run"):  # the ranks' tokens and drafts are still compared
        assert engine.check_with_lookup(asks, second_rank_sums_wrongly).rounds


def test_a_last_chunk_shaped_like_a_decode_step_on_lagging_devices(engine):
    chunks = partial(conditions.chunks_of, 32)
    engine.check([Ask(prompt(33 + engine.setup.k), 10)], chunks, conditions.lagging_device)


def test_lookup_drafts_a_loop_on_every_rank(engine):
    ask = Ask(prompt(4), 16, sampling={"logit_bias": {7: 100.0}})
    for seen in engine.check_with_lookup([ask]).notes["ranks"]:
        assert seen.report["draft_sources"]["lookup"]["accepted"] >= 6


def test_the_policy_gets_its_costs_and_its_choices_are_replayed(engine):
    assert all(seen.report["round_costs"] for seen in engine.ranks)
    engine.check([Ask(prompt(4), 10)], conditions.depth_policy)


@pytest.mark.only_on("simulator")
def test_a_steady_round_has_its_collectives_in_graphs_and_one_wait(engine):
    run = engine.check([Ask(prompt(4), ENDLESS, abort=6)], conditions.counted_steps)
    assert [step.paths for step in run.steps[1:]] == [ROUND] * (len(run.steps) - 1)
    first, second = (seen.run.notes["counts"][2:] for seen in run.notes["ranks"])
    assert all(counts.host_waits == 1 for counts in second), second
    # On the first rank another thread awaits the output's copy, and is counted too.
    assert sum(counts.host_waits for counts in first) <= 2 * len(first) + 1, first
    assert all(counts.eager_launches == 0 for counts in first + second)


class TestScenarios(scenarios.Hybrid, scenarios.AutoDepth):
    test_max_model_len = scenarios.Decoding.test_decodes_up_to_max_model_len_beside_a_short_request
    test_eager = scenarios.Speculation.test_graphs_draft_and_accept_as_the_eager_drafter_does


def second_rank_dies_in_its_third_step(host):
    from vllm.distributed import get_tensor_model_parallel_rank

    steps = iter(range(3, 0, -1))
    if get_tensor_model_parallel_rank() == 1:
        host.before_step.append(lambda _: next(steps) > 1 or os.kill(os.getpid(), signal.SIGKILL))
    return nullcontext()


def test_the_engine_fails_when_a_rank_dies(engine):
    """This ends the engine, and so the module. A hang would end in a dump of stacks instead."""
    with pytest.raises(EngineError) as caught:
        engine.check([Ask(prompt(4), ENDLESS)], second_rank_dies_in_its_third_step)
    assert "BrokenProcessPool" not in str(caught.value)
    assert "died" in engine.log.read_text()
