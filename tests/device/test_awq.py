"""An AWQ target keeps the fast path, with vLLM's own pass."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]
SETUP = Setup(Recipe("qwen3", "eagle", awq=True), k=3, arguments={"max_num_seqs": 3}, auto=True)


class TestAwq(scenarios.Decoding):
    pass
