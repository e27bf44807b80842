"""Tells Triton's compile hook of each launch that a device would have to compile for.

The interpreter compiles nothing, so without this vLLM's JIT monitor could never object.
"""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

from triton import knobs
from triton.runtime import interpreter
from triton.runtime.jit import KernelParam

_compiled: set[tuple[Any, str]] = set()


def install() -> None:
    interpreter.InterpretedFunction.params = property(_params)


@functools.cache
def _params(kernel: Any) -> list[KernelParam]:
    """As a compiled kernel has them."""

    def listed(option: str, number: int, name: str) -> bool:
        return bool({number, name} & set(kernel.kwargs.get(option) or ()))

    return [
        KernelParam(
            number,
            parameter,
            listed("do_not_specialize", number, name),
            listed("do_not_specialize_on_alignment", number, name),
        )
        for number, (name, parameter) in enumerate(inspect.signature(kernel.fn).parameters.items())
    ]


def note_launch(kernel: Any, arguments: dict[str, Any]) -> None:
    variant = str({p.name: _specialisation(p, arguments[p.name]) for p in kernel.params})
    if (kernel, variant) not in _compiled:
        _compiled.add((kernel, variant))
        if hook := knobs.runtime.jit_post_compile_hook:
            hook(fn=SimpleNamespace(name=kernel.fn.__name__), key=variant)


def _specialisation(parameter: KernelParam, value: Any) -> object:
    """Triton compiles apart for an integer that is 1, and for multiples of 16."""
    if parameter.is_constexpr or value is None:
        return value
    pointer = hasattr(value, "data_ptr")
    kind = value.dtype if pointer else type(value).__name__
    if parameter.do_not_specialize or not (pointer or type(value) is int):
        return kind
    if not pointer and value == 1:
        return 1
    number = value.data_ptr() if pointer else value
    return kind, number % 16 == 0 and not parameter.do_not_specialize_on_alignment
