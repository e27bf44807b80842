"""A seeded soak of a live server: its traffic, its clients, its judge and its tests."""

import pytest

pytest.register_assert_rewrite(f"{__name__}.suite")
