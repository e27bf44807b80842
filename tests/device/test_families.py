"""One short engine for each further family, against Transformers in fp32."""

import pytest

from tests.device.kit.engine import Engine, Setup
from tests.device.kit.families import FAMILIES, SMALL, FamilyModels
from tests.device.kit.rank_host import RanksHost
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("npu")]
WITH_MTP = ("glm4_moe", "qwen3_next")
IMAGES = {"limit_mm_per_prompt": {"image": 1, "video": 0}, "skip_mm_profiling": True}


@pytest.fixture
def start(request, device, log, tmp_path):
    def start(family, host_class=Engine.host_class, **arguments):
        arguments |= IMAGES if FAMILIES[family].vision else {}
        drafts = 2 * (family in WITH_MTP)
        setup = Setup(Recipe(family, "mtp" if drafts else None), drafts, SMALL | arguments)
        engine = Engine(setup, device, tmp_path, log.with_stem(f"{log.stem}_{family}"))
        engine.models_class, engine.host_class = FamilyModels, host_class
        request.addfinalizer(engine.stop)
        engine.start()
        return engine

    return start


@pytest.mark.parametrize("family", FAMILIES)
def test_family(start, family):
    """One prompt is longer than a chunk, and the other joins it while it decodes."""
    engine = start(family)
    asks = [Ask(prompt(37), 12), Ask(prompt(11), 8, start=4)]
    if FAMILIES[family].vision:  # text comes after it, and must see nothing of the image
        asks[0] = engine.models.image_request(12)
    run = engine.check(asks)
    assert "is untested" not in engine.log.read_text()
    assert len(set(run.replies[0].tokens)) > 4, "a model that repeats itself proves little"
    assert family not in WITH_MTP or run.acceptance > 0


@pytest.mark.devices(2)
def test_minimax_normalises_queries_and_keys_across_ranks(start):
    engine = start("minimax_m2", RanksHost, tensor_parallel_size=2, enable_expert_parallel=True)
    engine.check([Ask(prompt(9), 12)])
