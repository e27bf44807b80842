"""DeepSeek-V3.2 and its MTP head. Its indexer chooses 16 keys, and the prompts have up to 286."""

from functools import partial

import pytest

from tests.device.kit import conditions, latent, scenarios
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("npu")]
SIZES = {"prefill_cudagraph_capture_token_sizes": [32, 128]}
SIZES["decode_cudagraph_capture_request_sizes"] = [1, 3]  # so two requests are padded
# In bfloat16, rounding would choose another sixteenth key than the reference for one query in ten.
ARGUMENTS = {"max_num_seqs": 3, "dtype": "float16", "compilation_config": SIZES}
SETUP = Setup(Recipe("deepseek_v32", "mtp"), 2, ARGUMENTS, profile_memory=True, warm_up=True)


class ENGINE(Engine):
    models_class = latent.LatentModels


@scenarios.both_paths
def test_text_and_drafts_as_requests_come_and_go(engine, path, steady):
    asks = [Ask(prompt(57), 20), Ask(prompt(5), 16, start=2), Ask(prompt(30), 5, start=5)]
    run = engine.check(asks, partial(conditions.chunks_of, 32), *path, steady=steady)
    assert run.acceptance > 0


def test_a_lagging_device_crosses_a_block_edge(engine):
    engine.check([Ask(prompt(engine.block_size - 6), 14)], conditions.lagging_device)


def test_a_prefix_cache_hit_brings_the_indexers_keys(engine):
    shared = prompt(2 * engine.block_size + 30)
    _, second = engine.check([Ask(shared, 4), Ask(shared, 8, start=6)]).replies
    assert second.cached_tokens >= engine.block_size


def test_decodes_up_to_max_model_len(engine):
    engine.check([Ask(prompt(engine.max_model_len - 8), 8)])


@pytest.mark.only_on("simulator")
def test_a_steady_round_has_no_update_and_no_wait_for_lengths(engine):
    run = engine.check([Ask(prompt(4), scenarios.ENDLESS, abort=8)], conditions.counted_steps)
    assert run.host_waits == 0
    for counts in run.notes["counts"][2:]:  # the first steady step also loads the batch
        assert (counts.replays, counts.updates, counts.eager_launches) == (4, 0, 0), counts
