"""Hand Triton launches to Huawei's compiler.

triton-ascend replaces the `triton` package, so it lives in an environment of its own. Each
kernel travels there as source, with everything that it refers to in this process. What is
checked is therefore what would run after `register_kernels`.
"""

import ast
import importlib
import inspect
import json
import os
import subprocess
import tempfile
import textwrap
from functools import reduce
from pathlib import Path
from types import ModuleType

import triton.language as tl

ASCEND_PYTHON = Path(__file__).parents[2] / ".venv-ascend" / "bin" / "python"
# bishengir spends much of its time in malloc, unless glibc keeps many freed blocks at hand.
ENVIRONMENT = {"PATH": os.defpath, "GLIBC_TUNABLES": "glibc.malloc.tcache_count=65535"}


def plain_function(kernel):
    """The Python function beneath Triton's decorators."""
    while not inspect.isfunction(kernel):
        kernel = kernel.fn
    return kernel


def encode(value, functions):
    """Describe a kernel's global in JSON. Kernels that it reaches are added to `functions`."""
    if isinstance(value, ModuleType):
        return {"module": value.__name__}
    if isinstance(value, tl.constexpr):
        return {"constexpr": encode(value.value, functions)}
    if isinstance(value, tl.dtype):
        return {"dtype": value.name}
    if isinstance(value, int | float | str | None):
        return value
    if tl.core.is_builtin(value):  # as in `exp = tl.exp`
        return {"builtin": value.__name__}
    function = plain_function(value)
    name = f"{function.__module__}.{function.__name__}"
    if name not in functions:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        tree.decorator_list = []
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        used -= set(function.__code__.co_varnames)
        functions[name] = {"source": ast.unparse(tree)}
        functions[name]["globals"] = {
            key: encode(function.__globals__[key], functions)
            for key in sorted(used & function.__globals__.keys())
        }
    return {"function": name}


def make_job(launch):
    assert launch["version"] == 1, "the launches were recorded in another format"
    kernel = reduce(getattr, launch["name"].split("."), importlib.import_module(launch["module"]))
    functions = {}
    name = encode(kernel, functions)["function"]
    return {"kernel": name, "functions": functions} | {
        key: launch[key] for key in ("args", "options")
    }


def lower(launches, load_masks=False):
    """For each launch as the simulator records it: None, or why it does not lower."""
    assert ASCEND_PYTHON.exists(), "triton-ascend is not installed: run `make setup`"
    with tempfile.TemporaryDirectory() as folder:
        jobs, verdicts = Path(folder, "jobs.json"), Path(folder, "verdicts.json")
        jobs.write_text(json.dumps([make_job(x) | {"load_masks": load_masks} for x in launches]))
        script = Path(__file__).with_name("lower.py")
        # Our environment would bring along the simulator and Triton's interpreter.
        subprocess.run([ASCEND_PYTHON, script, jobs, verdicts], env=ENVIRONMENT, check=True)
        return json.loads(verdicts.read_text())
