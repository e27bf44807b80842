"""Qwen3.5 with no drafter, and with graphs that most batches are padded to."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import hybrid_setup

pytestmark = pytest.mark.extended
SIZES = {
    "decode_cudagraph_capture_request_sizes": [1, 2, 6],
    "prefill_cudagraph_capture_token_sizes": [32, 256],
}
SETUP = hybrid_setup(k=0, compilation_config=SIZES)


class TestHybridNoDrafter(scenarios.Decoding, scenarios.Hybrid, scenarios.RoundCounts):
    pass
