"""A hybrid with no drafter on two tensor-parallel ranks, which must draft from the same table."""

from dataclasses import replace

import pytest

from tests.device.kit.engine import hybrid_setup
from tests.device.kit.rank_host import FEW_GRAPHS, SHORT_BLOCKS
from tests.device.kit.rank_host import TensorParallelEngine as ENGINE  # noqa: F401
from tests.device.kit.records import Ask, prompt

pytestmark = [pytest.mark.devices(2), pytest.mark.extended]
WHOLE = hybrid_setup(k=0, **FEW_GRAPHS, **SHORT_BLOCKS, tensor_parallel_size=2)
SETUP = replace(
    WHOLE,
    recipe=replace(WHOLE.recipe, recurrent_layers=1, kv_heads=2),
    k=2,
    speculation={"successors": True},
    mixed={"target": "piecewise"},
)


def test_the_text_is_right_and_the_ranks_draft_alike(engine):
    # The lowest ids are in the table however little time the start had.
    sampling = {"allowed_token_ids": list(range(3, 23)), "temperature": 2.0, "seed": 0}
    run = engine.check([Ask(prompt(4), 10, sampling=sampling)])
    sequence = run.replies[0].sequence
    # Lookup alone drafts nothing that is not in the text.
    assert any(round_.drafts[0] not in sequence for round_ in run.rounds)
