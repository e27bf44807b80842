"""DeepSeek-V3 and its MTP head."""

from functools import partial

import pytest

from tests.device.kit import conditions, latent, scenarios
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("npu")]
SIZES = {"compilation_config": {"prefill_cudagraph_capture_token_sizes": [32, 128]}}
SETUP = Setup(
    Recipe("deepseek_v3", "mtp"),
    k=2,
    arguments={"max_num_seqs": 3} | SIZES,
    profile_memory=True,
    warm_up=True,
)


class ENGINE(Engine):
    models_class = latent.LatentModels


class TestLatent(scenarios.Speculation, scenarios.RoundCounts):
    # Only a drafter with plain attention takes prompts in two passes.
    test_the_drafter_only_writes_keys_and_values_for_prompt_tokens = None


def test_chunks_of_any_size_take_either_path(engine):
    """The last chunks have 4, 1, 16 and 17 tokens, and only the last of those is expanded."""
    asks = [Ask(prompt(length), 6, start=4 * i) for i, length in enumerate((4, 33, 48, 49))]
    engine.check(asks, partial(conditions.chunks_of, 32))


@pytest.mark.parametrize("during", [(), (latent.short_passes,)], ids=["whole", "in parts"])
def test_prefix_cache_hits_keep_text_and_drafts_right(engine, during):
    shared = prompt(2 * engine.block_size + 30)
    diverging = shared[:-20] + prompt(25, 1)
    asks = [Ask(shared, 5), Ask(shared, 5, start=5), Ask(diverging, 5, start=5)]
    first, *later = engine.check(asks, *during).replies
    assert first.cached_tokens == 0
    assert all(reply.cached_tokens >= engine.block_size for reply in later)


@scenarios.both_paths
def test_a_lagging_device_crosses_a_block_edge(engine, path, steady):
    asks = scenarios.one_and_four(engine.block_size, visitors=2)
    engine.check(asks, conditions.lagging_device, *path, steady=steady)
