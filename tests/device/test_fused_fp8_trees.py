"""Llama with FP8 channels and an FP8 KV cache, whose trees go through the fused pass."""

from functools import partial

import pytest

from tests.device.kit import fused, trees
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]

SIZES = {
    "decode_cudagraph_capture_request_sizes": [3],
    "prefill_cudagraph_capture_token_sizes": [32],
}
SETUP = Setup(
    Recipe("llama", fp8="channel", fp8_cache=True),
    k=3,
    arguments={"max_num_seqs": 3, "compilation_config": SIZES, "kv_cache_dtype": "fp8"},
    speculation={"tree_nodes": 9},
    on_cuda={"attention_backend": "TRITON_ATTN"},  # FlashAttention 4 would need CUTLASS
    auto=True,
    at_start=(fused.fused_wherever_it_agrees,),
)
ALWAYS_TREES = partial(trees.scripted_choices, (9,))


class TestFp8Trees(fused.Fused):
    def test_replies(self, engine):
        asks = [Ask(prompt(5, seed), 48) for seed in range(3)]
        trees.check(engine, asks, ALWAYS_TREES, judge_nodes=False)

    def test_replies_that_go_on_from_side_paths(self, engine):
        # A random model repeats itself only if it has few tokens to choose from.
        few = {"allowed_token_ids": [3, 4, 5]}
        asks = [
            Ask([3, 4, 5, 3, 5, 4, 4, 3, 3, 5, 5][seed:], 64, sampling=few) for seed in range(3)
        ]
        assert trees.check(engine, asks, ALWAYS_TREES, judge_nodes=False).notes["side_paths"]
