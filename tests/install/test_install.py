"""Installs the package as a user does, into new environments outside the checkout."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from vllm_accel.bench.server_engine import free_port
from vllm_accel.simulator import environment

ROOT = Path(__file__).parents[2]
UV = (sys.executable, "-m", "uv")
PATIENCE_S = 3000  # a new environment also compiles torch and vLLM to bytecode
# These tests may themselves be running under the simulator.
PLAIN = {
    name: value
    for name, value in os.environ.items()
    if name not in environment.simulated({}) and not name.startswith(("VLLM_", "PYTHON"))
}


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=PLAIN | variables, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"


def documented(start):
    """The block of shell commands in docs/simulator.md that begins with `start`."""
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/simulator.md").read_text(), re.DOTALL)
    (block,) = [block for block in blocks if block.startswith(start)]
    return block


@pytest.fixture
def source(tmp_path):
    """The sources, with nothing that was built from them."""
    source = tmp_path / "source"
    for folder in ("vllm_accel", "csrc"):
        unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / folder, source / folder, ignore=unbuilt)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def test_with_no_compiler_it_installs_whole_and_the_simulator_says_what_is_missing(
    source, tmp_path
):
    files = {str(path.relative_to(source)) for path in source.glob("vllm_accel/**/*.*")}
    files = {name for name in files if (source / name).is_file()}
    bare = {"PATH": str(tmp_path / "no programs"), "CC": "cc", "CXX": "c++"}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    run(sys.executable, "-c", build, cwd=source, **bare)
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files

    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    run(*UV, "pip", "install", "-p", "env", "--no-deps", "--no-cache", wheel, cwd=tmp_path, **bare)
    plugins = "import importlib.metadata as m; m.entry_points(group='vllm.platform_plugins')"
    run("env/bin/python", "-c", f"{plugins}['accel'].load()", cwd=tmp_path)
    command = [tmp_path / "env/bin/vllm-accel", "simulate", "--", "true"]
    done = subprocess.run(command, env=PLAIN | bare, capture_output=True, text=True)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "Install a C++17 compiler" in line


def wheel_of(source):
    run(*UV, "build", "--python", sys.executable, cwd=source)  # by way of the source archive
    (wheel,) = source.glob("dist/*.whl")
    return str(wheel)


def repository_of(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "All"]):
        run("git", *arguments, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture
def activated(source, tmp_path):
    """The variables of a new environment. uv links in what we require, where pip would copy it."""
    folder = tmp_path / "env"
    run(*UV, "venv", "--seed", "--python", sys.executable, folder, cwd=tmp_path)
    run(*UV, "pip", "install", "-p", folder, "-r", "pyproject.toml", cwd=source)
    inherited = [path for path in PLAIN["PATH"].split(":") if not path.startswith(sys.prefix)]
    yield {"VIRTUAL_ENV": str(folder), "PATH": ":".join([str(folder / "bin"), *inherited])}
    shutil.rmtree(folder)


@pytest.mark.extended
@pytest.mark.parametrize("package", [wheel_of, repository_of])
def test_the_documented_commands_serve_a_request(source, activated, tmp_path, package):
    install = documented("pip install .\n").replace(" .\n", f" {shlex.quote(package(source))}\n")
    run("bash", "-ec", install, cwd=tmp_path, **activated)
    shutil.rmtree(source)

    port = free_port()
    serve = f"{documented('vllm-accel simulate -- python').strip()} --host 127.0.0.1 --port {port}"
    variables = PLAIN | activated | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    log = tmp_path / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            ["bash", "-ec", serve],
            cwd=tmp_path,
            env=variables | {"OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        answer = ask(server, f"http://127.0.0.1:{port}", "What is the capital of France?")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        logged = log.read_text(errors="replace")
        print(f"The end of {log}:\n{logged[-10_000:]}")
    assert "Paris" in answer
    assert "vllm_accel: ready" in logged and "device: npu:0" in logged
    assert str(ROOT) not in logged


def ask(server, url, question):
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 10, "temperature": 0}
    deadline = time.monotonic() + PATIENCE_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.ConnectError):
            reply = httpx.post(
                f"{url}/v1/chat/completions", json=body, timeout=PATIENCE_S, trust_env=False
            )
            return reply.raise_for_status().json()["choices"][0]["message"]["content"]
        time.sleep(1)
    pytest.fail("The server did not come up.")
