"""Import rules that import-linter's layers do not cover."""

from graphlib import TopologicalSorter

import grimp
import pytest


@pytest.fixture(scope="module")
def graph():
    """It includes the imports inside functions, and those for type checking."""
    return grimp.build_graph("vllm_accel", include_external_packages=True, cache_dir=None)


def test_no_module_is_in_a_cycle(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(graph.modules)


def test_the_package_uses_no_mocks(graph):
    assert "torch" in graph.modules and "unittest" not in graph.modules
