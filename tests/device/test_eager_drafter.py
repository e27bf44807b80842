"""The `enforce_eager` of a draft, at a k whose widest batch of 42 tokens is on no usual grid."""

from tests.device.kit import scenarios
from tests.device.kit.checks import EAGER, EAGER_DRAFTER
from tests.device.kit.engine import Setup
from tests.device.kit.targets import Recipe

SETUP = Setup(
    Recipe("llama", "eagle"),
    k=6,
    speculation={"enforce_eager": True},
    steady=EAGER_DRAFTER,
    mixed=EAGER | {"target": "piecewise"},
)


class TestEagerDrafter(scenarios.Decoding):
    pass


def test_only_the_target_has_graphs(engine):
    captured = {role for role, graphs in engine.graphs.items() if graphs["count"]}
    assert captured == {"target"}, engine.graphs
    assert "draft_decode runs eagerly" in engine.log.read_text()
