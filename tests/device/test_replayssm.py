"""Qwen3.5 under `method: auto` with prefix caching, and with ReplaySSM, as on a GPU."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest

from tests.device.kit import conditions, fused, replayssm, scenarios
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.replayssm import check

pytestmark = [pytest.mark.extended, pytest.mark.only_on("cuda", "simulator")]
SETUP = replace(
    hybrid_setup(k=3, auto=True, max_logprobs=21),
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


def test_a_preempted_request_gets_its_state_back(engine):
    """Two requests fit until they reach a block's edge, with no block for any draft."""
    # The target's and the head's attention make a group of two layers, and so do the others.
    blocks = 1 + (engine.setup.recipe.recurrent_layers + 1) // 2
    asks = [Ask(prompt(engine.block_size - 14, seed), 28) for seed in range(2)]
    run = check(engine, asks, partial(conditions.free_blocks, 2 * blocks + 1))
    assert run.preemptions and any(step.steady and step.requests == 2 for step in run.steps)


@contextmanager
def admissions_noted(host):
    admitted = host.notes["admitted"] = []
    host.before_step.append(lambda step: admitted.append(len(step.scheduled_new_reqs)))
    yield


def test_a_full_cache_admits_two_steps_prompts_in_one(engine):
    """Four requests fit, and they end in four consecutive steps."""
    blocks = 1 + (engine.setup.recipe.recurrent_layers + 1) // 2
    asks = [Ask(prompt(5, seed), tokens) for seed, tokens in enumerate([3, 4, 5, 6] + [9] * 5)]
    full, no_drafts = partial(conditions.free_blocks, 4 * blocks), [0]
    run = check(
        engine, asks, full, partial(conditions.scripted_depths, no_drafts), admissions_noted
    )
    admitted = run.notes["admitted"]
    assert admitted[0] == 4 and 2 in admitted[1:], admitted
    assert not any(first and second for first, second in pairwise(admitted)), admitted
