"""The `enforce_eager` of a draft, at a k whose widest batch of 42 tokens is on no usual grid."""

from itertools import product

import pytest

from tests.device.kit import plans, scenarios
from tests.device.kit.checks import EAGER, EAGER_DRAFTER
from tests.device.kit.engine import RUN_PATIENCE_S, Setup
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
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


def test_at_any_k_and_width_each_load_has_a_graph_or_is_named(engine):
    usual = {"cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32, 40]}
    cases = list(product((1, 2, 4, 6), (1, 3, 6), ({}, usual)))
    speculation = engine.arguments["speculative_config"]
    variants = [
        {
            "speculative_config": speculation | {"num_speculative_tokens": k},
            "max_num_seqs": width,
            "compilation_config": sizes,
        }
        for k, width, sizes in cases
    ]
    results = engine._call(RUN_PATIENCE_S, plans.target_coverage, engine.arguments, variants)
    short = {}
    for (k, width, sizes), (loads, said) in zip(cases, results, strict=True):
        assert loads == [*range(1, len(loads) + 1)]
        if len(loads) < width or said:
            short[k, width, bool(sizes)] = (len(loads), said)
    # Only the user's ceiling of 40 tokens leaves a load out: the full batch of 42.
    assert short == {(6, 6, True): (5, ["target has no full graph for 6 to 6 requests"])}
