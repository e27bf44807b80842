"""One short engine for each other way to serve latent attention."""

from unittest.mock import patch

import pytest

from tests.device.kit import checks, lean, rank_lean
from tests.device.kit.checks import PIECEWISE, ROUND
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.latent import LatentModels
from tests.device.kit.rank_host import FEW_GRAPHS, TensorParallelEngine
from tests.device.kit.rank_server import RanksServer
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("npu")]
SMALL = FEW_GRAPHS | {"max_model_len": 96}
EXPERT_PARALLEL = SMALL | {"enable_expert_parallel": True}
# One prompt is longer than a chunk, and the other joins it while it decodes.
ASKS = [Ask(prompt(57), 12), Ask(prompt(19), 8, start=4)]


@pytest.fixture
def start(request, device, log, tmp_path):
    def start(engine_class, setup):
        engine = engine_class(setup, device, tmp_path, log.with_stem(request.node.name))
        engine.models_class = LatentModels
        request.addfinalizer(engine.stop)
        engine.start()
        return engine

    return start


def test_deepseek_v2_in_float16_with_no_drafter(start):
    start(Engine, Setup(Recipe("deepseek_v2"), 0, SMALL | {"dtype": "float16"})).check(ASKS)


def test_glm_4_7_flash_whose_heads_are_wider_and_no_power_of_two(start):
    assert start(Engine, Setup(Recipe("glm4_moe_lite", "mtp"), 2, SMALL)).check(ASKS).acceptance > 0


def test_glm_5_whose_second_layer_has_no_indexer(start):
    setup = Setup(Recipe("glm_moe_dsa", "mtp"), 2, SMALL | {"dtype": "float16"})
    assert start(Engine, setup).check(ASKS).acceptance > 0


def test_kimi_k2_with_a_drafter_of_plain_attention(start):
    engine = start(Engine, Setup(Recipe("kimi_k2", "eagle"), 2, SMALL))
    with patch.object(checks, "_rate_faults", lambda run: []):  # each draft is still judged
        assert engine.check(ASKS).rounds


@pytest.mark.devices(2)
def test_tensor_and_expert_parallel_under_auto(start):
    arguments = EXPERT_PARALLEL | {"tensor_parallel_size": 2}
    setup = Setup(Recipe("deepseek_v3", "mtp"), 2, arguments, rank_lean.LEAN, auto=True)
    engine = start(TensorParallelEngine, setup)
    # The reference does not round its weights to 8 bits, as the lean drafter does.
    with patch.object(checks, "TIE_MARGIN", 2 * checks.TIE_MARGIN):
        assert engine.check(ASKS, lean.head_only).acceptance > 0


@pytest.mark.devices(2)
def test_data_and_expert_parallel(start):
    arguments = EXPERT_PARALLEL | {"data_parallel_size": 2, "dp_sync_interval": 4}
    engine = start(RanksServer, Setup(Recipe("deepseek_v3", "mtp"), 2, arguments))
    assert engine.check(ASKS[:1]).acceptance > 0  # beside an idle rank
    asks = [Ask(prompt(4), 24), Ask(prompt(57), 8, start=3)]
    engine.check(asks, steady=[ROUND, PIECEWISE | {"draft_decode": "full"}], places=[0, 1])
