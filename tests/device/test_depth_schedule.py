"""A depth that falls as the batch grows, a sliding window, and graphs for small batches only."""

import pytest
import torch

from tests.device.kit import scenarios
from tests.device.kit.checks import PIECEWISE, ROUND
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended

SETUP = Setup(
    Recipe("qwen2", "eagle", heads=4, kv_heads=2, head_size=64, window=24),
    k=3,
    arguments={"compilation_config": {"decode_cudagraph_capture_request_sizes": [1, 2, 4]}},
    speculation={"num_speculative_tokens_per_batch_size": [(1, 1, 3), (2, 2, 2), (3, 6, 0)]},
)


@scenarios.both_paths
def test_every_depth_keeps_its_full_graphs(engine, path, steady):
    run = engine.check(scenarios.drain_and_refill(4), *path, steady=steady)
    assert {len(round_.drafts) for round_ in run.rounds} == {2, 3}
    assert {step.requests for step in run.steps if step.steady} == {1, 2, 3, 4}


def test_drafting_stops_and_resumes_within_a_request(engine):
    run = engine.check(scenarios.one_and_four(engine.block_size))
    drafted = {round_.step.index for round_ in run.replies[0].rounds}
    paused = {step.index for step in run.steps if step.steady} - drafted
    assert paused and min(drafted) < min(paused) and max(paused) < max(drafted)


def test_the_window_slides_under_speculation(engine):
    engine.check([Ask(prompt(engine.block_size + 12), 24), Ask(prompt(20), 10, start=6)])


def test_loads_beyond_the_users_sizes_are_named_at_start_up_and_counted(engine):
    assert "target has no full graph for 5 to 6 requests" in engine.log.read_text()
    asks = [Ask(prompt(3), 16), *(Ask(prompt(4, i), 4, start=3) for i in range(5))]
    # From Hopper on, such a step replays the full graph that a step with a prompt would.
    has_mixed_graphs = engine.device.kind == "cuda" and torch.cuda.get_device_capability() >= (9, 0)
    beyond = PIECEWISE | {"target": "full"} if has_mixed_graphs else PIECEWISE
    run = engine.check(asks, steady=[ROUND, beyond])
    assert run.fallbacks["batch beyond the capture plan"]
