"""`vllm-accel simulate` and its installation, as a user meets them."""

import json
import os
import signal
import subprocess
import sys

import pytest

from vllm_accel.simulator import environment

SIMULATE = [sys.executable, "-m", "vllm_accel.cli.main", "simulate"]
# These tests may themselves be running under the simulator.
PLAIN = {
    name: value
    for name, value in os.environ.items()
    if name not in environment.simulated({}) and not name.startswith(environment.PREFIX)
}


def run(*command, **variables):
    return subprocess.run(
        command, env=PLAIN | variables, capture_output=True, text=True, timeout=600
    )


def test_it_says_it_is_a_simulation_and_passes_output_and_status_through():
    result = run(*SIMULATE, "--devices", "3", "--", "sh", "-c", 'echo "$1"; exit 7', "-", "--a $b")
    assert (result.returncode, result.stdout) == (7, "--a $b\n")
    assert "simulation of 3 Ascend" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE])
def test_the_command_takes_over_the_process_and_its_signals(number):
    command = [*SIMULATE, "--", "sh", "-c", "echo $$; read line"]
    with subprocess.Popen(command, env=PLAIN, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        assert int(job.stdout.readline()) == job.pid
        job.send_signal(number)
        assert job.wait(60) == -number


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--"], {}, "Name a command"),
        (["--", "no such program"], {}, "Cannot run 'no such program'"),
        (["--devices", "0", "--", "true"], {}, "--devices"),
        (["--memory-mib", "2G", "--", "true"], {}, "not '2G'"),
        (["--", "true"], {"VLLM_ACCEL_SIM_LAZY": "yes"}, "VLLM_ACCEL_SIM_LAZY"),
    ],
)
def test_bad_input_gets_one_error(arguments, variables, message):
    result = run(*SIMULATE, *arguments, **variables)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_python_without_torch_stays_light_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    script = "import sys; print({'torch', 'triton', 'vllm_accel', 'ctypes'} & set(sys.modules))"
    result = run(*SIMULATE, "--", sys.executable, "-c", script, PYTHONPATH=str(tmp_path))
    assert result.stdout.splitlines() == ["mine", "mine", "set()"]  # vllm-accel is Python too


def test_outside_the_simulator_torch_is_untouched():
    script = """
import importlib.util, torch
from vllm_accel.simulator import control
print(importlib.util.find_spec("torch_npu"), hasattr(torch, "npu"), control.is_active())
control.counters()
"""
    result = run(sys.executable, "-c", script)
    assert result.stdout == "None False False\n"
    assert "AccelError: This process is not simulated" in result.stderr


CHILDREN = """
import json, multiprocessing, os

def report(name, visible):
    import torch_npu  # in the spawned child, before torch
    import torch
    from vllm_accel.simulator import control

    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = visible
    devices = torch.npu.device_count()
    total = torch.arange(4, device=f"npu:{devices - 1}").sum().item()
    settings = control.configure(lazy=False, stream_quota=99)
    print(json.dumps([name, devices, total, torch.npu.mem_get_info()[1] >> 20, settings]))

if __name__ == "__main__":
    import torch

    for method, visible in [("fork", "3,1"), ("spawn", "0,1,2,9,3")]:
        child = multiprocessing.get_context(method).Process(target=report, args=(method, visible))
        child.start()
        child.join()
        assert child.exitcode == 0
    print(torch.npu.device_count())
"""


@pytest.mark.extended
def test_forked_and_spawned_children_get_the_same_machine(tmp_path):
    script = tmp_path / "children.py"
    script.write_text(CHILDREN)
    flags = ["--devices", "4", "--memory-mib", "300", "--stream-quota", "50", "--lazy"]
    result = run(*SIMULATE, *flags, "--", sys.executable, script)
    assert result.returncode == 0, result.stderr
    settings = {"lazy": 1, "stream_quota": 50}
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        ["fork", 2, 6, 300, settings],
        ["spawn", 3, 6, 300, settings],
        4,
    ]


def test_without_torch_npu_it_says_how_to_install_it(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "TORCH_NPU_HOME", tmp_path)
    monkeypatch.setattr(environment.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(environment.AccelError, match=f"--target {tmp_path} torch-npu==2.14"):
        environment.check_installed()
