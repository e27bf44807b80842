"""Qwen3.5 under `method: auto` with prefix caching, and with ReplaySSM, as on a GPU."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from tests.device.kit import conditions, fused, replayssm, scenarios, settings
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.replayssm import check
from vllm_accel.scheduling.shape import DraftShape

pytestmark = [pytest.mark.extended, pytest.mark.only_on("cuda", "simulator")]
SETUP = replace(
    hybrid_setup(k=3, auto=True, max_logprobs=21, **settings.ARGUMENTS),
    warm_up=True,
    at_start=(replayssm.as_on_a_gpu, fused.fused_wherever_it_agrees),
)


class TestReplaySSM(
    replayssm.Rings,
    replayssm.ChunksOfOneToken,
    scenarios.Speculation,
    scenarios.Hybrid,
    scenarios.AutoDepth,
    scenarios.RoundCounts,
):
    pass


class TestFused(fused.Fused):
    pass


def test_it_is_on_with_no_flag(engine):
    assert "use_replayssm" not in engine.arguments
    assert "depth 0/1/2/3, ReplaySSM" in engine.log.read_text()


@pytest.mark.parametrize("depths", [[3], [0], [3, 3, 0, 0, 1, 2, 0]])
def test_a_block_that_was_filled_by_decoding_serves_a_prefix_hit(engine, depths):
    """The edge falls at another row of the ring for each, and at another draft of its step."""
    size, script = engine.block_size, partial(conditions.scripted_depths, depths)
    asks = [Ask(prompt(size - gap), gap + 8) for gap in (2, 7, 13)]
    replies = check(engine, asks, script, conditions.lagging_device).replies
    # The cache is emptied between runs, so the first turns run again.
    turns = [Ask(reply.sequence[: size + 2 + i], 4, start=30) for i, reply in enumerate(replies)]
    run = check(engine, [*asks, *turns], script, conditions.lagging_device)
    for first, again, turn in zip(replies, run.replies, run.replies[3:], strict=False):
        assert turn.cached_tokens == size or first.tokens != again.tokens
    assert any(turn.cached_tokens for turn in run.replies[3:])


def blocks_a_request(engine):
    # The target's and the head's attention make a group of two layers, and so do the others.
    return 1 + (engine.setup.recipe.recurrent_layers + 1) // 2


def test_a_preempted_request_gets_its_state_back(engine):
    """Two requests fit until they reach a block's edge, with no block for any draft."""
    asks = [Ask(prompt(engine.block_size - 14, seed), 28) for seed in range(2)]
    run = check(engine, asks, partial(conditions.free_blocks, 2 * blocks_a_request(engine) + 1))
    assert run.preemptions and any(step.steady and step.requests == 2 for step in run.steps)


@contextmanager
def prefills_apart_from_two_requests(host):
    """Notes whether each step has a prefill, and how many requests decode. Empty steps count."""
    kinds, schedule = host.notes.setdefault("kinds", []), host.scheduler.schedule

    def schedule_and_note(throttle_prefills):
        step = schedule(throttle_prefills)
        decodes = sum(map(bool, step.scheduled_cached_reqs.num_output_tokens))
        if host.scheduler.running:
            kinds.append((len(step.num_scheduled_tokens) > decodes, decodes))
        return step

    with (
        patch.object(host.scheduler, "schedule", schedule_and_note),
        patch("vllm_accel.scheduling.scheduler.MIN_REQUESTS_TO_SEPARATE", 2),
    ):
        yield


def deep_only_when_alone(host):
    return patch.object(
        host.scheduler.auto, "choose", lambda n: DraftShape.chain(1 if n > 1 else 3)
    )


class TestPrefillsApart:
    @pytest.mark.parametrize("depths", [[3], [0], [3, 1, 0, 2, 2]])
    def test_decodes_sit_out_each_chunk_and_keep_their_drafts(self, engine, depths):
        asks = [Ask(prompt(3), 30), Ask(prompt(4), 30, sampling={"temperature": 0.8, "seed": 1})]
        asks += [Ask(prompt(40), 8, start=2), Ask(prompt(5), 8, start=9), Ask([7], 8, start=12)]
        script = partial(conditions.scripted_depths, depths)
        chunks = partial(conditions.chunks_of, 16)
        during = script, chunks, prefills_apart_from_two_requests, conditions.lagging_device
        kinds = check(engine, asks, *during).notes["kinds"]
        assert kinds[2:8] == [(True, 0), (False, 2)] * 2 + [(True, 0), (False, 3)], kinds

    def test_they_draft_as_deep_as_the_batch_that_they_join(self, engine):
        asks = [Ask(prompt(3), 12), Ask(prompt(4), 12), Ask(prompt(5), 4, start=2)]
        during = conditions.depth_policy, deep_only_when_alone, prefills_apart_from_two_requests
        run = check(engine, asks, *during)
        assert [(step.requests, step.depth) for step in run.steps[1:4]] == [(2, 1), (1, 1), (3, 1)]

    def test_a_grammar_masks_the_drafts_from_before_the_prefill(self, engine):
        asks = [Ask(prompt(5), 40, sampling=settings.JSON), Ask(prompt(4), 16)]
        asks += [Ask(prompt(6, seed), 1, start=2 + 2 * seed) for seed in range(4)]
        run = engine.check(asks, prefills_apart_from_two_requests)
        assert run.notes["kinds"].count((True, 0)) > 3, run.notes["kinds"]
        settings.check_json(run.replies[0])

    def test_a_full_cache_gives_the_decodes_two_steps_for_each(self, engine):
        """Five requests fit, and three of them end in consecutive steps."""
        lengths = [3, 4, 5, 16, 16, 9, 9, 9, 2]
        asks = [Ask(prompt(5, seed), tokens) for seed, tokens in enumerate(lengths)]
        full = partial(conditions.free_blocks, 5 * blocks_a_request(engine))
        no_drafts = partial(conditions.scripted_depths, [0])
        run = check(engine, asks, full, no_drafts, prefills_apart_from_two_requests)
        prefills = [index for index, (prefill, _) in enumerate(run.notes["kinds"]) if prefill]
        assert prefills[2] - prefills[1] == 3, run.notes["kinds"]

    def test_a_full_cache_holds_no_decode_for_a_prompt_that_cannot_start(self, engine):
        asks = [Ask(prompt(5, seed), tokens) for seed, tokens in enumerate([4, 12, 12, 4])]
        full = partial(conditions.free_blocks, 3 * blocks_a_request(engine))
        no_drafts = partial(conditions.scripted_depths, [0])
        run = check(engine, asks, full, no_drafts, prefills_apart_from_two_requests)
        kinds = run.notes["kinds"]
        last_prefill = max(index for index, (prefill, _) in enumerate(kinds) if prefill)
        assert last_prefill > 3 and kinds[last_prefill] == (True, 0), kinds
        assert (False, 0) not in kinds[:last_prefill], kinds
