"""Qwen3.5 with no drafter, and with graphs that most batches are padded to."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import hybrid_setup

pytestmark = pytest.mark.only_on("cuda")
SETUP = hybrid_setup(k=0, compilation_config={"decode_cudagraph_capture_request_sizes": [1, 2, 6]})


class TestHybridNoDrafter(scenarios.Decoding, scenarios.Hybrid):
    pass
