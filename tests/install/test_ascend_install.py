"""Builds the environment as `make setup` does on an Ascend host, and proves what a CPU can.

With `ASCEND_HOME_PATH` naming a folder that holds CANN's `include` and `pkg_inc`, the whole of
triton-ascend's driver and launcher is compiled.
"""

import shutil
import sys
from pathlib import Path

import pytest

from tests.install.test_install import PLAIN, ROOT, run, source  # noqa: F401


@pytest.mark.extended
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="triton-ascend has no wheel for it")
def test_the_ascend_environment_imports_and_builds_tritons_host_code(source, tmp_path):  # noqa: F811
    shutil.copy(ROOT / "Makefile", source)
    (tmp_path / "npu-smi").touch(0o755)
    path = f"{tmp_path}:{PLAIN['PATH']}"
    # PyTorch's own index may be out of reach. The simulator lets torch_npu load beside any torch.
    settings = (f"PYTHON={sys.executable}", "TORCH_BACKEND=")
    run("make", ".venv/.ready", *settings, cwd=source, PATH=path, MAKEFLAGS="")
    packages = [each.name for each in source.glob(".venv/lib/*/site-packages/triton*.dist-info")]
    assert packages == ["triton_ascend-3.2.0.dist-info"]

    (tmp_path / "cann").mkdir()
    probe = (".venv/bin/python", Path(__file__).with_name("ascend_probe.py"), tmp_path / "cann")
    run(".venv/bin/vllm-accel", "simulate", "--", *probe, cwd=source, VLLM_NO_USAGE_STATS="1")
    shutil.rmtree(source)
