"""Qwen2 from a W8A8 checkpoint in float16: biases, and layers that vLLM puts into Transformers."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SETUP = Setup(
    Recipe("qwen2", "eagle", w8a8=True), k=2, arguments={"max_num_seqs": 3, "dtype": "float16"}
)


class TestDenseW8A8(scenarios.Decoding):
    pass
