"""A DSpark drafter under `auto`, with the lean drafter and lookup."""

import pytest

from tests.device.kit import block_scenarios

pytestmark = pytest.mark.extended
SETUP = block_scenarios.setup_of("dspark", warm_up=True)


class TestDSpark(block_scenarios.BlockDrafting):
    pass
