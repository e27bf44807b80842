"""The most drafts that lookup alone may have."""

import pytest

from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe
from vllm_accel.config.arguments import MAX_LOOKUP_DEPTH

pytestmark = pytest.mark.extended
SIZES = {
    "decode_cudagraph_capture_request_sizes": [2],
    "prefill_cudagraph_capture_token_sizes": [128],
}
SETUP = Setup(
    Recipe("llama"),
    k=MAX_LOOKUP_DEPTH,
    arguments={"max_num_seqs": 2, "max_model_len": 256, "compilation_config": SIZES},
    mixed={"target": "piecewise"},
)


def test_whole_rounds_cross_a_block_edge_and_the_models_limit(engine):
    same = {"allowed_token_ids": [3]}
    asks = [Ask(prompt(60), 120, sampling=same), Ask(prompt(156), 100, sampling=same)]
    run = engine.check(asks)
    assert max(round_.accepted for round_ in run.rounds) == MAX_LOOKUP_DEPTH
