"""Which device the entry point picks. Probes and vLLM are stand-ins; tests/loading has the real."""

import argparse
import os
import sys
from importlib import metadata
from types import SimpleNamespace
from unittest.mock import patch

import pytest

import vllm_accel
from vllm_accel.compat import version
from vllm_accel.errors import AccelError
from vllm_accel.platform import our_settings, selection  # noqa: F401 (before `machine` runs)
from vllm_accel.platform.failed import FailedPlatform

VARIABLE = "VLLM_ACCEL_DEVICE"
CUDA = "vllm_accel.platform.cuda.AccelCudaPlatform"
NPU = "vllm_accel.platform.npu.NpuPlatform"


class Machine:
    """Has both devices and the right vLLM, until a test changes it."""

    def __init__(self):
        self.gpu = self.npu = self.cann = self.torch_npu = True
        self.vllm_version = f"{version.VLLM_SERIES}.0"
        self.plugins = {}
        self.envs = SimpleNamespace(environment_variables={}, VLLM_PLUGINS=None)

    def load_library(self, name):
        if not self.cann:
            raise OSError(f"{name}: cannot open shared object file")

    def entry_points(self, group):
        plugins = self.plugins | {"accel": vllm_accel.register}
        return [SimpleNamespace(name=name, load=lambda f=f: f) for name, f in plugins.items()]

    def command(self, line):
        sys.orig_argv = ["python", *line.split()]
        is_module = line.startswith("-m ")
        sys.argv = ["-m", *line.split()[2:]] if is_module else line.split()

    def run(self, line):
        self.command(line)
        return vllm_accel.register()

    def refusal(self, line):
        with pytest.raises(SystemExit) as caught:
            self.run(line)
        return caught.value.code


@pytest.fixture
def machine():
    m = Machine()
    modules = {
        "vllm": SimpleNamespace(envs=m.envs),
        "vllm.platforms": SimpleNamespace(cuda_platform_plugin=lambda: "gpu" if m.gpu else None),
        "torch": SimpleNamespace(),
        "torch_npu": SimpleNamespace(npu=SimpleNamespace(is_available=lambda: m.npu)),
    }
    with (
        patch.dict(sys.modules, modules),
        patch.dict(os.environ),
        patch.multiple(sys, argv=["app.py"], orig_argv=[]),
        patch.object(selection, "find_spec", lambda _name: m.torch_npu or None),
        patch.object(selection.ctypes, "CDLL", m.load_library),
        patch.object(version, "version", lambda _name: m.vllm_version),
        patch.object(metadata, "entry_points", m.entry_points),
    ):
        os.environ.pop(VARIABLE, None)
        yield m


@pytest.mark.parametrize(
    ("line", "variable", "expected"),
    [
        ("/bin/vllm serve m --device cuda", None, CUDA),
        ("vllm serve m --device=CUDA", "npu", CUDA),
        ("vllm serve m --device npu --device Cuda", None, CUDA),
        ("vllm serve m --device auto", "cuda", CUDA),
        ("vllm serve m --device auto", None, NPU),
        ("vllm serve m", "CUDA", CUDA),
        ("vllm serve m", "", NPU),
        ("vllm serve m", "auto", NPU),
        ("vllm serve m --device-ids 0 --device-memory-utilization=0.5 -O3", "cuda", CUDA),
        ("-m vllm.entrypoints.cli.main serve m --device cuda", None, CUDA),
        ("train.py --device cuda:0", None, NPU),
        ("-m vllm_helper --device cuda", None, NPU),
        ("run.py vllm.entrypoints.x --device cuda", None, NPU),
    ],
)
def test_flag_then_variable_then_probe(machine, line, variable, expected):
    if variable is not None:
        os.environ[VARIABLE] = variable
    assert machine.run(line) == expected
    assert machine.run(line) == expected, "vLLM calls the entry point twice"
    assert machine.run("-c") == expected, "a child process has no flag"


def test_a_config_file_counts_as_a_flag_but_loses_to_one(machine, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("port: 1234\ndevice: cuda\n")
    os.environ[VARIABLE] = "npu"
    assert machine.run(f"vllm serve m --config {config}") == CUDA
    assert machine.run(f"vllm serve m --device npu --config {config}") == NPU
    config.write_text("device-ids: 0\n")
    assert machine.run(f"vllm serve m --config {config}") == NPU
    config.write_text("device: [")
    assert "cannot be read" in machine.refusal(f"vllm serve m --config {config}")


@pytest.mark.parametrize("missing", ["torch_npu", "cann", "npu"])
def test_the_probe_goes_on_to_cuda(machine, missing):
    setattr(machine, missing, False)
    assert machine.run("vllm serve m") == CUDA


def test_with_no_accelerator_the_plugin_stays_out(machine):
    machine.gpu = machine.cann = False
    machine.plugins = {"other": lambda: "Platform"}
    assert machine.run("vllm serve m") is None
    assert VARIABLE not in os.environ
    assert "Leave the flag out" in machine.refusal("vllm serve m --device auto")


@pytest.mark.parametrize(
    ("change", "flag", "words"),
    [
        ({"torch_npu": False}, "npu", "torch_npu is not installed"),
        ({"cann": False}, "npu", "set_env.sh"),
        ({"npu": False}, "npu", "npu-smi"),
        ({"gpu": False}, "cuda", "nvidia-smi"),
        ({}, "gpu", "--device gpu: no such device"),
        ({}, "", "no such device"),
        ({"vllm_version": "0.20.1"}, "npu", "0.20.1 is installed"),
        ({"plugins": {"ascend": lambda: "Platform"}}, "npu", "VLLM_PLUGINS=accel"),
    ],
)
def test_a_command_ends_with_one_line_and_takes_no_other_device(machine, change, flag, words):
    vars(machine).update(change)
    message = machine.refusal(f"vllm serve m --device {flag}")
    assert words in message
    assert "\n" not in message
    assert VARIABLE not in os.environ


@pytest.fixture
def gpu_with_another_vllm(machine):
    machine.vllm_version, machine.cann = "0.99.0", False
    # Nothing of that vLLM's may be relied on.
    sys.modules["vllm"] = sys.modules["vllm.platforms"] = None
    return machine


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve m",
        "vllm serve lookup --dtype auto --device-ids 0 --tool-call-parser none",
        'vllm serve m --speculative-config {"method":"eagle3","model":"lookup"}',
        'vllm serve m --additional-config {"lookup":true} -sc {broken',
        "app.py --device cuda",
    ],
)
def test_another_vllm_runs_as_stock_after_one_warning(gpu_with_another_vllm, caplog, line):
    assert gpu_with_another_vllm.run(line) is None
    assert gpu_with_another_vllm.run("-c") is None, "a child process"
    (warning,) = caplog.messages
    assert "stock vLLM" in warning and "0.99.0 is installed" in warning
    assert VARIABLE not in os.environ


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--device cuda", "--device cuda"),
        ("--device=auto", "--device auto"),
        ('--speculative-config {"method":"auto"}', 'the method "auto"'),
        ('--speculative_config={"method":"none"}', 'the method "none"'),
        ("--spec-method lookup", 'the method "lookup"'),
        ("-sc.method=auto", 'the method "auto"'),
        ('-sc {"method":"eagle","tree-nodes":0}', 'the key "tree_nodes"'),
        ("--speculative-config.lean_drafter true", 'the key "lean_drafter"'),
        ('--additional-config {"vllm_accel":{"fused_target":false}}', 'the key "vllm_accel"'),
        ("--worker-cls vllm_accel.worker.v2.worker.AccelWorker", "AccelWorker"),
    ],
)
def test_another_vllm_stops_a_command_that_asks_for_us(gpu_with_another_vllm, caplog, flags, named):
    message = gpu_with_another_vllm.refusal(f"vllm serve m {flags}")
    assert "0.99.0 is installed" in message and message.endswith(f"{named}.")
    assert "\n" not in message
    assert not caplog.messages


@pytest.mark.parametrize(
    "text", ["speculative-config:\n  method: auto", """speculative_config: '{"method": "auto"}'"""]
)
def test_another_vllm_stops_for_a_config_file_too(gpu_with_another_vllm, tmp_path, text):
    (config := tmp_path / "serve.yaml").write_text(text)
    line = f"vllm serve m --config {config}"
    assert 'the method "auto"' in gpu_with_another_vllm.refusal(line)
    assert gpu_with_another_vllm.run(f"{line} -sc.method ngram") is None


def test_another_vllm_stops_for_our_variable_and_on_an_npu(gpu_with_another_vllm):
    os.environ[VARIABLE] = "cuda"
    assert f"remove {VARIABLE}=cuda" in gpu_with_another_vllm.refusal("vllm serve m")
    del os.environ[VARIABLE]
    gpu_with_another_vllm.cann = True
    message = gpu_with_another_vllm.refusal("vllm serve m")
    assert "0.99.0 is installed" in message and "stock" not in message


def test_plugins_that_are_idle_broken_or_not_allowed_are_no_rivals(machine):
    machine.plugins = {"idle": lambda: None, "broken": lambda: 1 / 0, "barred": lambda: "Platform"}
    machine.envs.VLLM_PLUGINS = ["accel", "idle", "broken"]
    assert machine.run("vllm serve m") == NPU


def test_a_program_gets_an_exception_when_vllm_builds_the_platform(machine):
    os.environ[VARIABLE] = "tpu"
    assert machine.run("app.py") == "vllm_accel.platform.failed.FailedPlatform"
    with pytest.raises(AccelError, match=f"{VARIABLE}=tpu"):
        FailedPlatform()


def test_a_torch_npu_that_does_not_import_is_not_taken_for_no_npu(machine):
    sys.modules["torch_npu"] = None
    assert "torch_npu does not import" in machine.refusal("vllm serve m")


def test_an_unforeseen_error_also_stops_vllm(machine):
    sys.modules["torch_npu"].npu.is_available = lambda: 1 / 0
    assert machine.run("vllm serve m").endswith("FailedPlatform")
    with pytest.raises(ZeroDivisionError):
        FailedPlatform()


def test_vllm_learns_the_variables_name(machine):
    machine.run("vllm serve m --device cuda")
    assert machine.envs.environment_variables[VARIABLE]() == "cuda"


def test_only_vllms_commands_get_the_flag(machine):
    parser = argparse.ArgumentParser()
    parser.add_argument("--device-ids")
    machine.command("vllm serve m")
    selection.add_device_flag(parser)
    assert vars(parser.parse_args(["--device", "NPU"])) == {"device": "npu", "device_ids": None}

    own = argparse.ArgumentParser()
    own.add_argument("--device")
    machine.command("app.py")
    selection.add_device_flag(own)
    assert own.parse_args(["--device", "cuda:1"]).device == "cuda:1"


@pytest.mark.parametrize("lacks", ["gpu", "npu", "cann", "torch_npu"])
@pytest.mark.parametrize("variable", ["", "AUTO", "CUDA"])
def test_the_benchmark_expects_the_device_that_a_server_takes(machine, lacks, variable):
    setattr(machine, lacks, False)
    os.environ[VARIABLE] = variable
    with patch.dict(sys.modules, {"vllm": None, "vllm.platforms": None}):
        expected = selection.expected_device("auto")
    machine.gpu |= variable == "CUDA"
    assert machine.run("vllm serve model") == selection.DEVICES[expected].platform
