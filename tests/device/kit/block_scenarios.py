"""The tests that DFlash and DSpark share, under `auto` with the lean drafter and lookup."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.device.kit import checks, conditions, lean, lookup, scenarios
from tests.device.kit.block_drafters import DEPTH
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE, Recipe

MANAGERS = {"target": "full", "draft_decode": "full"}
MIXED = {"target": "piecewise", "draft_decode": "full"}

both_paths = pytest.mark.parametrize(
    ("path", "steady"),
    [((), [checks.ROUND]), ((conditions.managers_only,), [MANAGERS])],
    ids=["round", "managers"],
)


@contextmanager
def small_lean_head(host):
    """At start-up: give the LM head several blocks, and leave a full batch to vLLM's own."""
    from vllm_accel.drafters.lean import greedy_head

    with lean.small_blocks(host, 96), patch.object(greedy_head, "MAX_DRAFTS", 2 * DEPTH):
        yield


@contextmanager
def eager_drafter(host):
    manager = host.runner.speculator.query_cudagraph_manager
    with conditions.managers_only(host), patch.object(manager, "_graphs_captured", False):
        yield


def setup_of(method, **changes):
    sizes = {"decode_cudagraph_capture_request_sizes": [1, 4]}
    sizes["prefill_cudagraph_capture_token_sizes"] = [32, 128]
    arguments = {"max_num_seqs": 4, "compilation_config": sizes}
    settings = {
        "speculation": {"lean_drafter": True, "lookup": True},
        "auto": True,
        "at_start": (small_lean_head, lookup.heads_kept),
    }
    return Setup(Recipe("qwen3", method), DEPTH, arguments, mixed=MIXED, **settings | changes)


class BlockDrafting:
    @pytest.fixture
    def check(self, engine):
        """`engine.check` with lookup silent, and every draft judged by the lean reference."""
        dtype = getattr(torch, engine.arguments.get("dtype", "bfloat16"))  # the target's
        blocks = engine.facts["blocks"]
        reference = engine.models.drafter.lean(engine.device, blocks, head_dtype=dtype)
        with patch.object(engine.models, "drafter", reference):
            yield lambda asks, *during, **how: engine.check(asks, lean.head_only, *during, **how)

    def test_the_log_says_what_was_quantised(self, engine):
        said = "quantised 9 of 9 linear layers and the LM head (all 512 rows"
        assert said in engine.log.read_text()

    @both_paths
    def test_drafts_as_the_batch_changes_and_crosses_a_block_edge(
        self, engine, check, path, steady
    ):
        asks = scenarios.one_and_four(engine.block_size, visitors=2)
        chunks = partial(conditions.chunks_of, 64)
        run = check(asks, chunks, conditions.guarded_cache, *path, steady=steady)
        assert not run.notes["stray_writes"], run.notes["stray_writes"]
        assert run.acceptance > 0.2, run.acceptance

    @both_paths
    def test_the_block_follows_the_depth(self, check, path, steady):
        depths = partial(conditions.scripted_depths, [3, 3, 0, 0, 2, 2, 2, 1, 1, 1])
        asks = [Ask(prompt(14), 20), Ask(prompt(19), 10)]
        run = check(asks, depths, conditions.lagging_device, *path, steady=steady)
        assert {len(round_.drafts) for round_ in run.rounds} == {1, 2, 3}
        assert path or set(run.fallbacks) == {"prefill"}, run.fallbacks

    def test_the_eager_drafter_agrees(self, check):
        asks, eagerly = [Ask(prompt(23), 10)], {"target": "full", "draft_decode": "eager"}
        with patch.object(checks, "_path_faults", lambda *_: []):
            eager = check(asks, eager_drafter)
        assert eager.steps[1].paths == eagerly
        checks.check_same_rounds(eager, check(asks))

    def test_decodes_up_to_max_model_len(self, engine, check):
        check([Ask(prompt(engine.max_model_len - 9), 9)])

    def test_a_reload_refreshes_the_copies(self, check):
        check([Ask(prompt(15), 8)], lean.reloaded)

    @pytest.mark.usefixtures("check")  # for its reference
    def test_lookup_drafts_a_loop_that_the_drafter_cannot_know(self, engine):
        ask = Ask(prompt(4), 20, sampling={"logit_bias": {7: 100.0}})
        reference = engine.models.drafter.with_narrow_context(engine.device)
        with patch.object(engine.models, "drafter", reference):
            run = engine.check([ask], lookup.heads_noted)
        assert lookup.check_drafts(run, VOCAB_SIZE)["lookup", "accepted"] >= 3 * DEPTH
