"""The public classes that need torch_npu. tests/unit has the rest."""

from tests.public_surface import NEED_AN_NPU, check_imports


def test_the_paths_import():
    assert NEED_AN_NPU
    for path in NEED_AN_NPU:
        check_imports(path)
