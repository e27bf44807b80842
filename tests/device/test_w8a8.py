"""Qwen3-MoE from a W8A8 checkpoint, with a 16-bit EAGLE head.

Its experts and most dense layers have scales by channel and by token. One layer has them by
tensor, for weights and activations alike, and one is ignored.
"""

from tests.device.kit import scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

SETUP = Setup(Recipe("qwen3_moe", "eagle", w8a8=True), k=2, arguments={"max_num_seqs": 3})


class TestW8A8(scenarios.Speculation, scenarios.RoundCounts):
    pass
