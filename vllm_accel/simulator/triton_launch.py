"""Runs Triton kernels as tasks on the current stream, so they are captured and replayed too."""

import functools
import inspect
import itertools
import json
import math
import os
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import mangle_type

from vllm_accel.simulator import environment, triton_interpreter, triton_speedups, triton_variants
from vllm_accel.simulator.errors import SimulatorError

MAX_PROGRAMS = 65535
_logged: set[tuple[str, str]] = set()


def install() -> None:
    interpreter.InterpretedFunction.run = _launch
    triton_interpreter.install()
    triton_speedups.install()
    triton_variants.install()


def _launch(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    # Not at the top: Triton may be imported before torch, or by it.
    import torch  # noqa: F401  (importing it is what loads the runtime)
    import torch_npu

    from vllm_accel.simulator import runtime

    arguments = _bind(kernel.fn, args, kwargs)
    triton_variants.note_launch(kernel, arguments)
    # A device compiles a kernel that is only warmed up, so it must lower too.
    if path := os.environ.get(environment.TRITON_LOG):
        _log(path, describe_launch(kernel.fn, args, kwargs))
    if warmup:
        return
    name = kernel.fn.__qualname__
    _, constants = _parameters(kernel.fn)
    sizes = [int(size) for size in (grid(arguments) if callable(grid) else grid)]
    sizes += [1] * (3 - len(sizes))
    # With this variable set, triton-ascend loops over the programs, however many there are.
    if math.prod(sizes) > MAX_PROGRAMS and os.environ.get("TRITON_ALL_BLOCKS_PARALLEL", "0") == "0":
        raise SimulatorError(
            f"{name}: Ascend runs at most {MAX_PROGRAMS} programs a launch, not a grid of {sizes}."
        )
    frozen = {
        key: value if key in constants else _freeze(name, key, value)
        for key, value in arguments.items()
    }
    function = kernel.rewrite()

    def run_grid() -> None:
        triton_speedups.prepare_language()
        body = triton_interpreter.with_interpreted_aliases(function)
        builder = interpreter.interpreter_builder
        builder.set_grid_dim(*sizes)
        with np.errstate(all="ignore"):  # a device overflows and divides by zero in silence
            for index in itertools.product(*map(range, sizes)):
                builder.set_grid_idx(*index)
                body(**frozen)

    runtime.launch(name, run_grid, torch_npu.npu.current_device())


@functools.cache
def _parameters(function: Any) -> tuple[inspect.Signature, frozenset[str]]:
    """A kernel's signature, and the names of its compile-time constants."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    return signature, frozenset(p.name for p in parameters if "constexpr" in str(p.annotation))


def _bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments by name, without launch options such as `num_warps`."""
    signature, _ = _parameters(function)
    bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k in signature.parameters})
    bound.apply_defaults()
    return bound.arguments


def _freeze(kernel: str, name: str, value: Any) -> Any:
    """An argument as the interpreter takes it. Of a tensor, only the address is kept."""
    from vllm_accel.simulator.tensors import check_dtype, on_npu

    if hasattr(value, "data_ptr"):
        if not on_npu(getattr(value, "base", value)):
            raise SimulatorError(f"{kernel}: `{name}` is on the host, and must be on the NPU.")
        check_dtype(value.dtype)
    if isinstance(value, float):
        handle = interpreter.TensorHandle(np.array([value], dtype=np.float32), tl.float32)
        return tl.tensor(handle, tl.float32)
    return interpreter._implicit_cvt(value)


def describe_launch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What the compiler needs to know of a launch of `function`, a kernel's undecorated body."""
    _, constants = _parameters(function)
    arguments = _bind(function, args, kwargs)
    return {
        "version": 1,
        "module": function.__module__,
        "name": function.__qualname__,
        "args": {name: _describe(value, name in constants) for name, value in arguments.items()},
        "options": {name: kwargs[name] for name in sorted(kwargs.keys() - arguments.keys())},
    }


def _log(path: str, record: dict[str, Any]) -> None:
    line = json.dumps(record, default=str)
    if (path, line) not in _logged:
        _logged.add((path, line))
        with open(path, "a") as log:
            log.write(line + "\n")


def _describe(value: Any, constant: bool) -> list[Any]:
    if hasattr(value, "data_ptr"):
        return ["ptr", str(value.dtype)]
    if constant or value is None or isinstance(value, tl.constexpr):
        value = value.value if isinstance(value, tl.constexpr) else value
        return ["const", {"dtype": value.name} if isinstance(value, tl.dtype) else value]
    return ["scalar", mangle_type(value)]
