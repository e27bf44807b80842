"""`--kv-offloading-size` for each layout of the cache."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from tests.device.kit import conditions
from tests.device.kit.engine import Engine, Setup, hybrid_setup
from tests.device.kit.latent import LatentModels
from tests.device.kit.models import Models
from tests.device.kit.rank_host import FEW_GRAPHS, SHORT_BLOCKS
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
SMALL = FEW_GRAPHS | {"max_model_len": 512, "kv_offloading_size": 0.05}
HYBRID = hybrid_setup(2, **SMALL | SHORT_BLOCKS)
CASES = {
    "plain": (Setup(Recipe("qwen3", "eagle3", kv_heads=2, draft_heads=4), 2, SMALL), Models),
    "latent": (Setup(Recipe("deepseek_v3", "mtp"), 2, SMALL), LatentModels),
    "hybrid": (replace(HYBRID, recipe=replace(HYBRID.recipe, recurrent_layers=1)), Models),
}


@contextmanager
def wiped_cache(host):
    """So a byte that does not come back from the host shows."""
    for cache in host.runner.kv_caches:
        cache.zero_()
    yield


@pytest.mark.parametrize(
    "case", ["plain", pytest.param("latent", marks=pytest.mark.only_on("npu")), "hybrid"]
)
def test_a_prefix_comes_back_from_the_host(request, device, log, tmp_path, case):
    setup, models_class = CASES[case]
    engine = Engine(setup, device, tmp_path, log.with_stem(f"{log.stem}_{case}"))
    engine.models_class = models_class
    request.addfinalizer(engine.stop)
    engine.start()
    shared = prompt(2 * engine.block_size + 10)
    assert engine.check([Ask(shared, 6)]).replies[0].cached_tokens == 0
    # Each run begins by emptying the device's prefix cache.
    run = engine.check([Ask(shared, 10)], wiped_cache, conditions.lagging_device)
    assert run.replies[0].cached_tokens >= engine.block_size
