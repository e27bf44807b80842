"""vLLM's `draft_model`, where attention needs exact lengths on the host."""

import re
from contextlib import contextmanager
from unittest.mock import patch

import pytest

from tests.device.kit import conditions, scenarios
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("npu")]
SIZES = {"decode_cudagraph_capture_request_sizes": [1, 4]}
SETUP = Setup(
    Recipe("qwen3", "draft_model"),
    k=3,
    arguments={
        "max_num_seqs": 4,
        "compilation_config": SIZES | {"prefill_cudagraph_capture_token_sizes": [32, 128]},
    },
    steady={"target": "full"},
    mixed={"target": "piecewise"},
)


@contextmanager
def replays_counted(host):
    speculator = host.runner.speculator
    managers = speculator.prefill_cudagraph_manager, speculator.decode_cudagraph_manager
    with (
        patch.object(managers[0], "run_fullgraph", wraps=managers[0].run_fullgraph) as prefill,
        patch.object(managers[1], "run_fullgraph", wraps=managers[1].run_fullgraph) as decode,
    ):
        yield
    host.notes["replays"] = min(prefill.call_count, decode.call_count)


def test_drafts_from_graphs_as_the_batch_changes(engine):
    asks = scenarios.one_and_four(engine.block_size, visitors=2)
    run = engine.check(asks, replays_counted, conditions.lagging_device)
    assert run.acceptance > 0.3
    assert run.notes["replays"] >= sum(step.steady for step in run.steps) > 0


def test_the_table_lists_the_drafters_graphs(engine):
    assert re.search(r"draft_prefill +FULL.*\n.*draft_decode +FULL", engine.log.read_text())


def test_the_eager_drafter_agrees(engine):
    engine.check([Ask(prompt(3), 12), Ask(prompt(8), 12)], conditions.eager_drafter)


def test_decodes_up_to_max_model_len(engine):
    engine.check([Ask(prompt(engine.max_model_len - 9), 9)])
