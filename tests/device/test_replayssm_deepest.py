"""ReplaySSM at its greatest depth, where every step writes the state, without prefix caching."""

from dataclasses import replace
from functools import partial

import pytest

from tests.device.kit import conditions, replayssm, scenarios
from tests.device.kit.engine import hybrid_setup
from tests.device.kit.records import Ask, prompt

pytestmark = [pytest.mark.extended, pytest.mark.only_on("cuda", "simulator")]
SETUP = replace(
    hybrid_setup(k=7, auto=True, max_logprobs=21, enable_prefix_caching=False),
    warm_up=True,
    at_start=(replayssm.as_on_a_gpu,),
)


class TestDeepest(replayssm.Rings, replayssm.ChunksOfOneToken):
    def test_prompts_shaped_like_decode_steps(self, engine):
        scenarios.Hybrid().test_prompts_and_last_chunks_shaped_like_decode_steps(engine)


def test_it_is_on_with_no_flag(engine):
    assert "depth 0/1/2/3/5/7, ReplaySSM" in engine.log.read_text()


@scenarios.both_paths
def test_kernels_of_every_width_share_a_ring(engine, path, steady):
    script = [depth for depth in (7, 0, 5, 1, 3, 0, 2) for _ in range(3)]
    asks = [Ask(prompt(3 + i), scenarios.ENDLESS, abort=len(script) + 2) for i in range(3)]
    depths = partial(conditions.scripted_depths, script)
    run = replayssm.check(engine, asks, depths, *path, steady=steady)
    assert {step.depth for step in run.steps if step.steady} == set(script)
