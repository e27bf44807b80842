"""A DFlash drafter under `auto`, with the lean drafter and lookup."""

import pytest

from tests.device.kit import block_scenarios

pytestmark = pytest.mark.extended
SETUP = block_scenarios.setup_of("dflash", warm_up=True)


class TestDFlash(block_scenarios.BlockDrafting):
    pass
