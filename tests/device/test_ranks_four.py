"""A server of Qwen3-MoE and an EAGLE head on two data-parallel pairs of tensor-parallel ranks."""

import pytest

from tests.device.kit import conditions
from tests.device.kit.checks import PIECEWISE, ROUND
from tests.device.kit.engine import Setup
from tests.device.kit.rank_host import FEW_GRAPHS
from tests.device.kit.rank_server import RanksServer
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.devices(4), pytest.mark.extended]
RANKS = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
SETUP = Setup(
    Recipe("qwen3_moe", "eagle"),
    k=2,
    arguments=FEW_GRAPHS | RANKS | {"dp_sync_interval": 4},
    on_cuda={"moe_backend": "triton"},
    warm_up=True,
    profile_memory=True,
)
ENGINE = RanksServer


def test_an_idle_pair_follows_a_busy_one_on_lagging_devices(engine):
    run = engine.check([Ask(prompt(5), 16)], conditions.lagging_device)
    assert [seen.device for seen in run.notes["ranks"]] == [0, 1, 2, 3]
    assert run.acceptance > 0


def test_a_decoding_pair_follows_the_others_prompt(engine):
    asks = [Ask(prompt(4), 24), Ask(prompt(41), 8, start=3)]
    engine.check(asks, steady=[ROUND, PIECEWISE | {"draft_decode": "full"}], places=[0, 1])


def test_the_server_fails_when_a_rank_dies(engine):
    """This ends the server, and so the module."""
    assert "died" in engine.kill_the_last_rank_mid_reply(others_hang=True), engine.tail()
