"""What the device tests are made of: tiny models, their fp32 reference, and a watched engine."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.checks", f"{__name__}.scenarios")
