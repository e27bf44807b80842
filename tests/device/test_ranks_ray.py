"""A server of Llama and an EAGLE head on two tensor-parallel ranks, under the Ray executor."""

import pytest

from tests.device.kit import conditions
from tests.device.kit.engine import Setup
from tests.device.kit.rank_host import FEW_GRAPHS
from tests.device.kit.rank_server import RanksServer
from tests.device.kit.ray_cluster import ray_cluster
from tests.device.kit.records import Ask, prompt
from tests.device.kit.scenarios import SETTINGS
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.devices(2), pytest.mark.extended]
SETUP = Setup(
    Recipe("llama", "eagle", heads=4, kv_heads=2),
    k=3,
    arguments=FEW_GRAPHS | {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"},
    warm_up=True,
    profile_memory=True,
)


class ENGINE(RanksServer):
    def start(self):
        resources = {"NPU": 2} if self.device.simulated else {}  # Ray finds real ones itself
        environment = self.device.environment | self.environment
        cluster = ray_cluster(environment, resources, self.log.with_suffix(".ray.log"))
        self.environment |= self.stack.enter_context(cluster)
        super().start()


def test_text_and_drafts_in_and_out_of_the_round_graph(engine):
    asks = [
        Ask(prompt(engine.block_size - 9), 24),
        Ask(prompt(4), 12, sampling=SETTINGS[3] | {"seed": 0}),
        Ask(prompt(5), 8, start=4, sampling={"presence_penalty": 2.0}),
    ]
    run = engine.check(asks, conditions.lagging_device)
    assert run.acceptance > 0
    assert {seen.device for seen in run.notes["ranks"]} == {0, 1}


def test_the_server_fails_when_a_rank_dies(engine):
    """This ends the server, and so the module."""
    assert "died" in engine.kill_the_last_rank_mid_reply(others_hang=True), engine.tail()
