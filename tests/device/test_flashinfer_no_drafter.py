"""The fused pass on FlashInfer's FP8 cache. With no drafter, all its kernels have full graphs."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.device.kit import fused, scenarios
from tests.device.kit.checks import MANAGERS, ROUND
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.targets import Recipe

pytestmark = [
    pytest.mark.only_on("cuda"),
    pytest.mark.extended,
    pytest.mark.skipif(find_spec("flashinfer") is None, reason="FlashInfer is not installed"),
]
SETUP = Setup(
    Recipe("llama", heads=4, kv_heads=2, fp8="channel", fp8_cache=True),
    arguments={"max_num_seqs": 3, "attention_backend": "FLASHINFER", "kv_cache_dtype": "fp8"},
    at_start=(fused.fused_wherever_it_agrees,),
)


class ENGINE(Engine):
    def __init__(self, setup, *rest):
        from vllm.utils.flashinfer import supports_trtllm_attention

        steady = ROUND if supports_trtllm_attention() else MANAGERS
        super().__init__(replace(setup, steady=steady), *rest)


class TestFlashInferCache(fused.Fused):
    def test_replies(self, engine):
        engine.check(scenarios.drain_and_refill(engine.max_num_seqs))
        engine.check(scenarios.one_and_four(engine.block_size, visitors=2))
