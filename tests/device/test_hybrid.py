"""Qwen3.5 as it is published: a Gated DeltaNet hybrid behind a vision tower, with an MTP head.

It is fed embeddings and turned by M-RoPE, and runs under `method: auto` with prefix caching.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
from vllm.exceptions import VLLMValidationError

from tests.device.kit import conditions, scenarios
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.records import Ask, Image, prompt
from tests.device.kit.scenarios import SETTINGS
from tests.device.kit.targets import SPECIAL_TOKENS, make_tokenizer

SETUP = hybrid_setup(
    k=3,
    auto=True,
    multimodal=True,
    limit_mm_per_prompt={"image": 1, "video": 0},
    # The tower itself runs in test_hybrid_multimodal.py.
    skip_mm_profiling=True,
    enable_mm_embeds=True,
    # A state for each draft, also on a GPU. test_replayssm.py has that device's default.
    additional_config={"vllm_accel": {"replayssm": False}},
)


class TestHybrid(
    scenarios.Speculation, scenarios.Hybrid, scenarios.AutoDepth, scenarios.RoundCounts
):
    @pytest.mark.extended
    def test_a_seed_gives_the_reply_that_it_gives_with_no_drafts(self, engine):
        super().test_a_seed_gives_the_reply_that_it_gives_with_no_drafts(engine)

    @pytest.mark.extended  # Every other test already judges the drafts by an fp32 drafter.
    def test_graphs_draft_and_accept_as_the_eager_drafter_does(self, engine):
        super().test_graphs_draft_and_accept_as_the_eager_drafter_does(engine)

    @pytest.mark.extended  # Prompts also join a batch that drains and refills.
    def test_prompts_join_decoding_requests_in_reused_slots(self, engine):
        super().test_prompts_join_decoding_requests_in_reused_slots(engine)

    @pytest.mark.extended  # tests/npu/test_state_moves.py checks the kernels that move it.
    def test_the_state_moves_on_at_a_block_edge(self, engine):
        super().test_the_state_moves_on_at_a_block_edge(engine)

    @pytest.mark.extended  # test_eagle.py reaches the limit too.
    def test_decodes_up_to_max_model_len_beside_a_short_request(self, engine):
        super().test_decodes_up_to_max_model_len_beside_a_short_request(engine)

    @pytest.mark.extended  # Another scenario changes the depth at every step.
    @scenarios.both_paths
    def test_the_depth_changes_within_requests(self, engine, path, steady):
        super().test_the_depth_changes_within_requests(engine, path, steady)


@pytest.mark.extended
def test_sampling_follows_the_target(engine):
    scenarios.check_sampling(engine, [SETTINGS[0], SETTINGS[3]])


@pytest.mark.extended
def test_a_preempted_request_gets_its_state_back(engine):
    """Two requests fit until they reach a block's edge."""
    # The target's and the head's attention make a group of two layers, and so do the others.
    groups = (engine.setup.recipe.recurrent_layers + 1) // 2
    blocks = 1 + groups * (engine.setup.k + 1)
    asks = [Ask(prompt(engine.block_size - 14, seed), 28) for seed in range(2)]
    run = engine.check(asks, partial(conditions.free_blocks, 2 * blocks + 1))
    assert run.preemptions


def ask_with_image(models, side, **settings):
    """The image's embeddings are those of ordinary tokens, so the references need no tower."""
    start, end, placeholder, *_ = make_tokenizer().convert_tokens_to_ids(list(SPECIAL_TOKENS))
    before, cells = [*prompt(3), start], prompt(side**2)
    embeddings = models.target.model.embed_tokens.weight[cells].tolist()
    image = Image(len(before), side, embeddings, placeholder)
    return Ask([*before, *cells, end, *prompt(2)], image=image, **settings)


def test_positions_after_an_image_keep_their_offset(engine):
    """The offset belongs to a slot, so a request with no image takes one over afterwards."""
    asks = [
        Ask(prompt(5), 60),
        ask_with_image(engine.models, 4, max_tokens=60),
        ask_with_image(engine.models, 6, max_tokens=200, start=3, abort=16),
        Ask(prompt(6), 24, start=18),
    ]
    engine.check(asks)


def refused_first(ask, host):
    with pytest.raises(VLLMValidationError, match=r"image_embeds: its shape is .* must be \[16, "):
        host._add("refused", ask)
    return nullcontext()


@pytest.mark.parametrize(("rows", "columns"), [(-1, None), (None, -1)])
def test_embeddings_of_the_wrong_shape_are_refused(engine, rows, columns):
    ask = ask_with_image(engine.models, 4, max_tokens=4)
    cut = [row[:columns] for row in ask.image.embeddings[:rows]]
    misshapen = replace(ask, image=replace(ask.image, embeddings=cut))
    engine.check([ask], partial(refused_first, misshapen))
