"""Qwen3.5 with no drafter, and with graphs that most batches are padded to."""

from dataclasses import replace

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.engine import hybrid_setup

pytestmark = pytest.mark.extended
SIZES = {
    "decode_cudagraph_capture_request_sizes": [1, 2, 6],
    "prefill_cudagraph_capture_token_sizes": [32, 256],
}
SETUP = replace(
    hybrid_setup(k=0, compilation_config=SIZES), at_start=(fused.fused_wherever_it_agrees,)
)


class TestHybridNoDrafter(scenarios.Decoding, scenarios.Hybrid, scenarios.RoundCounts):
    pass


class TestFused(fused.Fused):
    pass
