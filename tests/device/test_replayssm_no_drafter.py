"""`--use-replayssm` without speculation, where the layers advance their rings themselves."""

from dataclasses import replace

import pytest

from tests.device.kit import fused, replayssm, scenarios
from tests.device.kit.engine import hybrid_setup

pytestmark = [pytest.mark.extended, pytest.mark.only_on("cuda", "simulator")]
SETUP = replace(
    hybrid_setup(k=0, max_logprobs=21, use_replayssm=True),
    at_start=(replayssm.as_on_a_gpu, fused.fused_wherever_it_agrees),
)


class TestNoDrafter(replayssm.Rings, scenarios.Hybrid):
    pass


class TestFused(fused.Fused):
    pass
