"""The doctor on broken machines, made of stand-ins. tests/npu/test_doctor_plan.py has the plan."""

import importlib
import json
import os

import pytest

from vllm_accel.cli.main import main
from vllm_accel.doctor import ascend, installation


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("VLLM_", "ASCEND_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(ascend, "_DRIVER_RECORD", tmp_path / "version.info")
    monkeypatch.syspath_prepend(tmp_path)


def install(folder, name, version, entry_points=""):
    info = folder / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(entry_points)


def found(name):
    (check,) = [check for check in installation.check_installation() if check.name == name]
    return f"{check.status}: {check.message}"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("raise ImportError('libcudart.so.13 is missing')", "libcudart.so.13 is missing"),
        ("import os; print('noise', flush=True); os._exit(139)", "The process died"),
    ],
)
def test_it_reports_on_a_vllm_that_does_not_import(tmp_path, capfd, source, words):
    (tmp_path / "vllm.py").write_text(source)
    install(tmp_path, "vllm", "0.20.1")
    assert main(["doctor", "some-model", "--json"]) == 1
    report = json.loads(capfd.readouterr().out)
    errors = {c["name"]: c["message"] for c in report["checks"] if c["status"] == "error"}
    assert (report["version"], report["ok"], report["plan"]) == (1, False, None)
    assert words in errors["import"]
    assert "0.20.1 is installed" in errors["vllm"]


def test_packages_that_do_not_go_together(tmp_path):
    install(tmp_path, "torch", "2.14.0+cpu")
    install(tmp_path, "torch_npu", "2.9.0.post1")
    assert found("torch-npu").startswith("error: It is for torch 2.9.")
    install(tmp_path, "triton", "3.6.0")
    install(tmp_path, "triton_ascend", "3.2.0")
    assert "Uninstall both" in found("triton")


def test_the_nvidia_driver(tmp_path):
    assert found("NVIDIA driver").startswith("note: ")
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'H100, 580.1'\n")
    tool.chmod(0o755)
    assert found("NVIDIA driver") == "ok: H100, 580.1"
    tool.write_text("#!/bin/sh\necho 'version mismatch'; exit 18\n")
    assert found("NVIDIA driver").startswith("warning: nvidia-smi fails (version mismatch)")


def test_cann_is_missed_only_beside_an_ascend_driver(tmp_path, monkeypatch):
    assert found("CANN").startswith("note: ")
    (tmp_path / "version.info").write_text("Version=25.5.1\nascendhal_version=7.35\n")
    assert found("Ascend driver") == "ok: 25.5.1"
    assert found("CANN").startswith("warning: ASCEND_HOME_PATH is not set")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert found("CANN").startswith("warning: No toolkit")
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text("version=9.1.0\n")
    assert found("CANN").startswith("ok: 9.1.0")


@pytest.mark.parametrize(
    ("driver", "status"),
    [("24.1.rc3", "error"), ("25.0.rc1.1", "warning"), ("25.5.0", "warning"), ("26.0.RC1", "ok")],
)
def test_the_ascend_drivers_version(tmp_path, driver, status):
    (tmp_path / "version.info").write_text(f"Version={driver}\n")
    assert found("Ascend driver").startswith(f"{status}: {driver}")


@pytest.mark.parametrize(
    ("cann", "status"),
    [
        ("8.3.RC1", "error"),
        ("9.0.0", "warning"),
        ("9.1.1", "ok"),
        ("9.2.0", "warning"),
        ("x", "warning"),
    ],
)
def test_canns_version(tmp_path, monkeypatch, cann, status):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    (tmp_path / "x86_64-linux").mkdir()
    (tmp_path / "x86_64-linux/ascend_toolkit_install.info").write_text(f"version={cann}\n")
    assert found("CANN").startswith(f"{status}: {cann} in ")


def test_what_triton_needs_on_an_ascend_host(tmp_path, monkeypatch):
    def problems(**packages):
        checks = ascend.check_ascend({name.replace("_", "-"): v for name, v in packages.items()})
        return {c.name: c.message for c in checks if c.status in ("warning", "error")}

    monkeypatch.setattr(ascend, "_NEEDED_MODULES", ("json", "pybind11_of_this_test"))
    assert not problems(), "this is no Ascend host yet"
    (tmp_path / "version.info").write_text("Version=25.5.1\n")
    bare = problems(torch="2.14.0+cu130", torch_npu="2.14.0")
    assert "triton-ascend==3.2.0" in bare["triton-ascend"]
    assert "without CUDA" in bare["torch"]
    assert "pybind11_of_this_test" in bare["packages"] and "json" not in bare["packages"]
    assert "bisheng, bishengir-compile, g++" in bare["compilers"]
    assert "3.5.0" in problems(triton_ascend="3.5.0")["triton-ascend"]

    (tmp_path / "pybind11_of_this_test.py").touch()
    importlib.invalidate_caches()
    for program in ("bisheng", "bishengir-compile", "clang++"):
        (tmp_path / program).touch(0o755)
    assert list(problems(torch="2.14.0+cpu", triton_ascend="3.2.0")) == ["CANN"]


def test_plugins_and_variables(tmp_path, monkeypatch):
    install(tmp_path, "vllm_ascend", "1.0", "[vllm.platform_plugins]\nascend = vllm_ascend:go\n")
    assert found("plugins").startswith("warning: Other platform plugins are installed (ascend)")
    monkeypatch.setenv("VLLM_PLUGINS", "accel")
    assert found("plugins").startswith("ok: ")
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert found("plugins").startswith("error: VLLM_PLUGINS='' turns vllm_accel off")
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "1")
    assert found("environment").startswith("warning: VLLM_ASCEND_ENABLE_NZ")
