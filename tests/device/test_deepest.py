"""The most drafts that an engine may have: a round of 17 tokens, wider than a GPU's cache block."""

import pytest

from tests.device.kit import scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.scenarios import SETTINGS
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SIZES = {
    "decode_cudagraph_capture_request_sizes": [2],
    "prefill_cudagraph_capture_token_sizes": [64],
}
SETUP = Setup(
    Recipe("llama", "eagle"),
    k=16,
    arguments={
        "max_num_seqs": 2,
        "max_model_len": 160,
        "max_num_batched_tokens": 64,
        "compilation_config": SIZES,
    },
    warm_up=True,
)


@scenarios.both_paths
def test_drafts_cross_a_block_edge_and_the_models_limit(engine, path, steady):
    sampled = Ask(prompt(4), 12, sampling=SETTINGS[3] | {"seed": 0})
    asks = [Ask(prompt(120), 12), sampled, Ask(prompt(engine.max_model_len - 20), 20)]
    run = engine.check(asks, *path, steady=steady)
    assert max(len(round_.drafts) for round_ in run.rounds) == 16
