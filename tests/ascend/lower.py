"""Lower Triton kernels for an Atlas A2. Runs in `.venv-ascend`, which has no torch or vLLM.

Reads a JSON list of jobs (see `toolchain.py`) from the file named first, and writes one
verdict for each to the file named second: null, or why the kernel does not lower.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ascendnpuir
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.ascend import compiler as ascend
from triton.backends.compiler import GPUTarget

CHIP = "Ascend910B3"
TARGET = GPUTarget("npu", CHIP, 0)
# What triton-ascend passes by default, and last, what TRITON_ALL_BLOCKS_PARALLEL adds.
BISHENGIR = [
    str(Path(ascendnpuir.__file__).parent / "bin" / "bishengir-compile"),
    f"--target={CHIP}",
    "--enable-auto-multi-buffer=True",
    "--enable-auto-bind-sub-block=True",
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
    "--enable-auto-blockify-loop",
]
# hivmc, which comes with CANN, turns the planned kernel into a binary. It is the last stage.
REACHED_LAST_STAGE = "External hivmc run fails"
# The adapter's first passes. After them, a store of two operands has no mask.
MASK_PASSES = ["--discrete-mask-access-conversion", "--triton-to-unstructure"]
WHOLE_BLOCK_STORE = re.compile(r"tt\.store %[^ ,]+, %[^ ,]+ [^:]*: tensor<(?!1x!)")
WHOLE_BLOCK_LOAD = re.compile(r"tt\.load %[^ ,]+ [^:]*: tensor<(?!1x!)")
UNSIGNED_SHIFT = re.compile(r"(%\w+) = arith\.shrui %\w+, (%\w+) : tensor<[\dx]+i(\d+)>")
CONSTANT = re.compile(r"(%\w+) = arith\.constant dense<(-?\d+)>")
# A value of each type that the JIT does not specialise on.
SCALARS = {"u1": False, "i32": 7, "i64": 2**32 + 7, "u64": 2**63 + 7, "fp32": 0.5}


def decode(value, functions):
    """The object that `toolchain.encode` described."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    return {
        "builtin": vars(tl).get,
        "constexpr": lambda inner: tl.constexpr(decode(inner, functions)),
        "dtype": tl.dtype,
        "function": functions.get,
        "module": importlib.import_module,
    }[kind](content)


def rebuild(job, folder):
    """The job's kernel and the functions it calls, as triton-ascend's own JIT functions."""
    functions, scopes = {}, {}
    for name, function in job["functions"].items():
        path = folder / f"{name}.py"  # Triton reads a function's source from its file.
        path.write_text("@triton.jit\n" + function["source"])
        module, _, short_name = name.rpartition(".")
        scopes[name] = {"__name__": module, "triton": triton, "tl": tl}
        scopes[name] |= {key: decode(value, {}) for key, value in function["globals"].items()}
        exec(compile(path.read_text(), path, "exec"), scopes[name])
        functions[name] = scopes[name][short_name]
    for name, function in job["functions"].items():
        scopes[name] |= {
            key: decode(value, functions) for key, value in function["globals"].items()
        }
    return functions[job["kernel"]]


def check_masks(module, folder, loads):
    """Refuse a store that the compiler would turn into a rewrite of its whole block.

    It does so when the mask is not a range. Masked elements then get back the value that was
    read a moment before, even if they belong to another program or lie outside the tensor.
    With `loads`, also refuse such a load, which may touch memory that is not mapped.
    """
    path = folder / "kernel.ttir"
    path.write_text(str(module))
    command = [ascend._get_triton_adapter_opt_path(), path, *MASK_PASSES]
    converted = subprocess.run(command, capture_output=True, check=True).stdout.decode()
    if len(WHOLE_BLOCK_STORE.findall(converted)) > len(WHOLE_BLOCK_STORE.findall(str(module))):
        raise ValueError("a store loses its mask")
    if loads and len(WHOLE_BLOCK_LOAD.findall(converted)) > len(
        WHOLE_BLOCK_LOAD.findall(str(module))
    ):
        raise ValueError("a load loses its mask")


def check_shifts(module):
    """Refuse a right shift of an unsigned vector, unless a mask clears the bits that came in.

    The compiler makes such a shift signed.
    """
    text = str(module)
    constants = {name: int(value) for name, value in CONSTANT.findall(text)}
    for shift in UNSIGNED_SHIFT.finditer(text):
        result, bits, width = shift.groups()
        limit = 1 << (int(width) - constants[bits]) if bits in constants else 0
        scope = text[shift.end() :].partition(f"{result} = ")[0]  # a later region may reuse it
        for use in re.findall(rf".*{result}\b.*", scope):
            operands = re.search(r"arith\.andi (%\w+), (%\w+)", use)
            if not (operands and any(0 <= constants.get(x, -1) < limit for x in operands.groups())):
                raise ValueError("an unsigned shift is not masked")


def through_jit(kernel, job):
    """What triton-ascend's own launch hands to its compiler, after binding and hashing it."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: TARGET,
        )
    )
    triton.compiler.compile = lambda source, **_: source
    arguments = {}
    for name, (kind, value) in job["args"].items():
        if kind == "ptr":
            arguments[name] = SimpleNamespace(dtype=value, data_ptr=lambda: 0)
        else:
            arguments[name] = decode(value, {}) if kind == "const" else SCALARS[value]
    source = kernel.run(**arguments, **job["options"], grid=(1,), warmup=True)
    source.hash()  # resolves every attribute that the kernel names, also in a dead branch
    return source


def to_linalg(job, folder):
    source = through_jit(rebuild(job, folder), job)
    backend = ascend.AscendBackend(TARGET)
    options = backend.parse_options(job["options"])
    context = ir.context()
    ir.load_dialects(context)
    metadata = {"hash": "", **vars(options)}
    module = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    module = ascend.make_ttir(module, metadata, options)
    check_masks(module, folder, job["load_masks"])
    check_shifts(module)
    linalg = ascend.ttir_to_linalg(module, metadata, options, named_ops=True)
    return ascend._parse_linalg_metadata(linalg, metadata)[0]


def front_end(job):
    """Returns (linalg, None), or (None, the reason for failing)."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return to_linalg(job, Path(folder)), None
        except subprocess.CalledProcessError as error:
            return None, "triton-adapter: " + error.stderr.decode()[:1000]
        except Exception as error:
            while error.__cause__:
                error = error.__cause__
            return None, f"front end: {type(error).__name__}: {str(error)[-1000:]}"


def back_end(linalg):
    """Run bishengir up to and including its plan of on-chip memory."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.mlir").write_text(linalg)
        command = [*BISHENGIR, "kernel.mlir", "-o", "kernel"]
        try:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)
        except subprocess.TimeoutExpired:
            return "bishengir: did not finish"
    errors = [line for line in done.stderr.splitlines() if "error" in line.lower()]
    errors = [line[:300] for line in errors if "hivmc" not in line]
    if done.returncode == 0 or REACHED_LAST_STAGE in done.stderr:
        return None
    return "bishengir: " + ("\n".join(errors[:4]) or f"exit status {done.returncode}")


def main(jobs_path, verdicts_path):
    jobs = json.loads(Path(jobs_path).read_text())
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        fronts = list(pool.map(front_end, jobs))
        # Many signatures differ only in what a kernel never reads.
        programs = list({linalg for linalg, _ in fronts if linalg})
        programs.sort(key=len, reverse=True)  # A long one that came last would leave a core idle.
        verdicts = dict(zip(programs, pool.map(back_end, programs), strict=True))
    Path(verdicts_path).write_text(json.dumps([why or verdicts[linalg] for linalg, why in fronts]))


if __name__ == "__main__":
    main(*sys.argv[1:])
