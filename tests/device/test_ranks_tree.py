"""Draft trees on two tensor-parallel ranks, which must build and walk the same tree."""

from unittest.mock import patch

import pytest

from tests.device.kit import checks
from tests.device.kit.engine import Setup
from tests.device.kit.rank_host import FEW_GRAPHS
from tests.device.kit.rank_host import TensorParallelEngine as ENGINE  # noqa: F401
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.devices(2), pytest.mark.extended]
SETUP = Setup(
    Recipe("qwen2", "eagle", heads=4, kv_heads=2, head_size=64),
    k=3,
    arguments=FEW_GRAPHS | {"tensor_parallel_size": 2},
    speculation={"tree_nodes": 9},
)


def test_the_text_is_right_where_side_branches_are_accepted(engine):
    asks = [
        Ask(prompt(length), 24, sampling={"temperature": 1.0, "top_k": 3, "seed": length})
        for length in (4, 7)
    ]
    with patch.object(checks, "_acceptance_faults", lambda _: []):  # It knows only the chain.
        run = engine.check(asks)
    assert any(
        round_.drafts[: round_.accepted] != reply.sequence[round_.known :][: round_.accepted]
        for reply in run.replies
        for round_ in reply.rounds
        if round_.known + round_.accepted <= len(reply.sequence)
    )
