"""The public classes that need vLLM's CUDA libraries. tests/unit has the rest."""

from tests.public_surface import NEED_A_GPU, check_imports


def test_the_paths_import(posed):
    assert list(posed.map(check_imports, NEED_A_GPU))
