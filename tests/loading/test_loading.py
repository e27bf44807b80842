"""The installed plugin in the real `vllm` command. Nothing here gets as far as loading a model."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent
SIMULATE = (BIN / "vllm-accel", "simulate", "--")
SERVE = (BIN / "vllm", "serve", "no-such-model", "--host=127.0.0.1")
RESOLVE = """
import sys
from vllm.platforms import current_platform
print(type(current_platform).__module__, [m for m in sys.modules if m.startswith("vllm_accel")])
"""


def run(*command, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("VLLM_")}
    offline = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    environment = inherited | offline | {k: str(v) for k, v in variables.items()}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


def refusal(result):
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr + result.stdout
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("vllm_accel: ")]
    return line


def install(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


@pytest.mark.skipif(find_spec("torch_npu") is not None, reason="this machine has torch_npu")
def test_a_config_file_asks_for_an_npu_with_no_torch_npu(tmp_path):
    (tmp_path / "serve.yaml").write_text("device: NPU\n")
    result = run(*SERVE, "--config", tmp_path / "serve.yaml")
    assert "torch_npu is not installed" in refusal(result)


@pytest.mark.extended
def test_a_misspelt_device_is_not_replaced_by_the_one_that_is_there():
    assert "--device nup: no such device" in refusal(run(*SIMULATE, *SERVE, "--device=nup"))


@pytest.mark.extended
def test_another_vllm_stops_a_command_that_asks_for_us(tmp_path):
    install(tmp_path, "vllm", "0.20.1")
    result = run(*SERVE, "--speculative-config", '{"method": "auto"}', PYTHONPATH=tmp_path)
    assert "0.20.1 is installed" in refusal(result)


@pytest.mark.skipif(find_spec("torch_npu") is not None, reason="this machine has torch_npu")
def test_another_vllm_otherwise_runs_as_stock_after_one_warning(tmp_path):
    install(tmp_path, "vllm", "0.20.1")
    result = run(sys.executable, "-c", RESOLVE, PYTHONPATH=tmp_path)
    assert result.stdout.splitlines()[-1].startswith("vllm.platforms."), result.stderr
    assert (result.stdout + result.stderr).count("0.20.1 is installed") == 1


@pytest.mark.extended
def test_a_second_platform_plugin(tmp_path):
    install(tmp_path, "rival", "1.0", "[vllm.platform_plugins]\nrival = rival:register\n")
    (tmp_path / "rival.py").write_text("def register():\n    return 'rival.Platform'\n")
    assert "`rival` is active too" in refusal(run(*SIMULATE, *SERVE, PYTHONPATH=tmp_path))


@pytest.mark.extended
def test_a_program_gets_an_exception():
    result = run(sys.executable, "-c", RESOLVE, VLLM_ACCEL_DEVICE="tpu")
    assert result.returncode == 1
    assert "AccelError: VLLM_ACCEL_DEVICE=tpu" in result.stderr.splitlines()[-1]


@pytest.mark.extended
def test_the_probe_finds_an_npu_and_help_shows_the_flag():
    result = run(*SIMULATE, BIN / "vllm", "serve", "--help=device")
    assert result.returncode == 0, result.stderr
    assert "--device {auto,cuda,npu}" in result.stdout
    assert "--device-ids" in result.stdout


def test_with_plugins_off_vllm_imports_nothing_of_ours():
    result = run(sys.executable, "-c", RESOLVE, VLLM_PLUGINS="", VLLM_ACCEL_DEVICE="npu")
    platform, our_modules = result.stdout.splitlines()[-1].split(maxsplit=1)
    assert platform.startswith("vllm.platforms.")
    assert our_modules == "[]"
