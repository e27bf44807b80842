"""Trees under FlashInfer, with blocks that it must split. The drafter grows them by level."""

from functools import partial
from importlib.util import find_spec

import pytest

from tests.device.kit import fused, scenarios, trees
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [
    pytest.mark.only_on("cuda"),
    pytest.mark.extended,
    pytest.mark.skipif(find_spec("flashinfer") is None, reason="FlashInfer is not installed"),
]
SETUP = Setup(
    Recipe("qwen3", "eagle", heads=4, kv_heads=2),
    k=3,
    arguments={"max_num_seqs": 3, "attention_backend": "FLASHINFER", "block_size": 48},
    speculation={"tree_nodes": 9},
    auto=True,
    at_start=(fused.fused_wherever_it_agrees,),
)


class ENGINE(Engine):
    def __init__(self, *arguments):
        from vllm.utils.flashinfer import supports_trtllm_attention

        if not supports_trtllm_attention():
            pytest.skip("needs Hopper or later, and flashinfer-cubin or NVIDIA's server")
        super().__init__(*arguments)


class TestFlashInferTrees(fused.Fused):
    @pytest.mark.parametrize("choices", [(9,), (9, 9, 3, 0, 9, 1)], ids=["trees", "and chains"])
    def test_replies_drafts_and_nodes(self, engine, choices):
        asks = [Ask(prompt(30, seed), 48, start=seed) for seed in range(3)]
        run = trees.check(engine, asks, partial(trees.scripted_choices, choices))
        assert all(run.notes["trees"][index] for index in range(len(asks)))

    def test_chains_as_the_batch_changes(self, engine):
        engine.check(scenarios.drain_and_refill(engine.max_num_seqs))
