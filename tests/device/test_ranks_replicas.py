"""A server of two data-parallel replicas of a dense model. They do not step together."""

import time

import pytest

from tests.device.kit.checks import ROUND
from tests.device.kit.engine import Setup
from tests.device.kit.rank_host import FEW_GRAPHS
from tests.device.kit.rank_server import RanksServer
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.devices(2), pytest.mark.extended]
SETUP = Setup(Recipe("llama", "eagle"), k=3, arguments=FEW_GRAPHS | {"data_parallel_size": 2})


class ENGINE(RanksServer):
    def start(self):
        """The other simulated servers fork their ranks. This one starts them as an NPU does."""
        self.environment.pop("VLLM_WORKER_MULTIPROC_METHOD", None)
        super().start()


def test_each_keeps_its_round_graph_while_the_other_reads_a_prompt(engine):
    run = engine.check([Ask(prompt(4), 32), Ask(prompt(90), 16, start=2)], places=[0, 1])
    assert run.acceptance > 0
    for device, seen in enumerate(run.notes["ranks"]):
        assert seen.device == device
        assert {str(step.paths) for step in seen.run.steps if step.steady} == {str(ROUND)}


def test_an_idle_replica_does_nothing(engine):
    run = engine.check([Ask(prompt(engine.max_model_len - 14), 14)], places=[1])
    assert not run.notes["ranks"][0].passes


def test_each_has_series_of_its_own(engine):
    deadline = time.monotonic() + 60
    while not all(engine.metric("vllm_accel:steps_total", role="round", engine=n) for n in "01"):
        assert time.monotonic() < deadline, engine.tail()
        time.sleep(0.5)


def test_the_server_fails_when_a_rank_dies(engine):
    """This ends the server, and so the module."""
    assert "died" in engine.kill_the_last_rank_mid_reply(), engine.tail()
