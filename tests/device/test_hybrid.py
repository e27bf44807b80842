"""Qwen3.5, a Gated DeltaNet hybrid, with its MTP head under `method: auto`, and prefix caching."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.scenarios import SETTINGS

pytestmark = pytest.mark.only_on("cuda")
SETUP = hybrid_setup(k=3, auto=True)


class TestHybrid(scenarios.Speculation, scenarios.Hybrid, scenarios.AutoDepth):
    pass


def test_sampling_follows_the_target(engine):
    scenarios.check_sampling(engine, [SETTINGS[0], SETTINGS[3]])
