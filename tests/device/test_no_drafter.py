"""Qwen2 with a sliding window and no drafter."""

import pytest

from tests.device.kit import conditions, faults, scenarios
from tests.device.kit.engine import EngineError, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.scenarios import SETTINGS
from tests.device.kit.targets import Recipe

SETUP = Setup(
    Recipe("qwen2", heads=4, kv_heads=2, window=24),
    arguments={"compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 2, 6]}},
    warm_up=True,
)


class TestNoDrafter(scenarios.Decoding, scenarios.RoundCounts):
    pass


def test_the_window_slides_over_a_block_edge(engine):
    """The first block leaves the window, and goes to the request that comes later."""
    engine.check([Ask(prompt(engine.block_size + 16), 16), Ask(prompt(20), 8, start=12)])


def test_sampling_follows_the_target(engine):
    scenarios.check_sampling(engine, [SETTINGS[0], SETTINGS[3]])


def test_the_device_may_lag_far_behind_the_host(engine):
    engine.check([Ask(prompt(4), 20)], conditions.lagging_device)


@pytest.mark.only_on("simulator")
def test_planted_fault_no_wait_stream(engine):
    """This may break the engine, so it ends the module."""
    with pytest.raises((AssertionError, EngineError), match="wrong text|(?i:deadlock)"):
        engine.check([Ask(prompt(4), 20)], conditions.lagging_device, faults.no_wait_stream)
