"""Two tensor-parallel ranks must make the same drafts: with DSpark, and from earlier replies."""

from unittest.mock import patch

import pytest
import torch

from tests.device.kit import block_scenarios, lean, lookup, rank_lean
from tests.device.kit.block_drafters import DEPTH
from tests.device.kit.engine import Setup
from tests.device.kit.rank_host import FEW_GRAPHS, TensorParallelEngine
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import VOCAB_SIZE, Recipe

pytestmark = [pytest.mark.extended, pytest.mark.devices(2)]
ENGINE = TensorParallelEngine
SETUP = Setup(
    Recipe("qwen3", "dspark"),
    DEPTH,
    FEW_GRAPHS | {"tensor_parallel_size": 2, "worker_cls": rank_lean.WORKER},
    speculation={"lean_drafter": True, "lookup": True, "lookup_scope": "server"},
    mixed=block_scenarios.MIXED,
)


@pytest.fixture(autouse=True)
def rounded_drafter(engine):
    blocks = torch.arange(VOCAB_SIZE).view(2, -1).tolist()  # Each rank's rows are one block.
    reference = engine.models.drafter.lean(engine.device, blocks, ranks=2)
    with patch.object(engine.models, "drafter", reference):
        yield


def test_each_rank_scores_its_own_rows_of_the_lean_lm_head(engine):
    run = engine.check([Ask(prompt(14), 12), Ask(prompt(19), 8, start=2)], lean.head_only)
    assert run.acceptance > 0.2


def test_an_earlier_reply_overrules_the_drafter_only_for_its_own_cache_salt(engine):
    def whole_rounds(salt):
        ask = Ask(prompt(11), 20, sampling={"frequency_penalty": 2.0}, cache_salt=salt)
        run = engine.check([ask], lookup.heads_noted)
        return sum(round_.accepted == DEPTH for round_ in run.rounds)

    first = whole_rounds("one")
    assert whole_rounds("one") >= first + 2
    assert whole_rounds("another") == first
