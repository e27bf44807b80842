"""Has Triton work out each operation's promotions, casts and broadcasts once for its types.

That work takes longer than the arithmetic. The first call notes what Triton asks of the
interpreter's builder, and later calls with the same types and constants only repeat that.
"""

from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder, interpreter_semantic

# These do nothing but call the builder, in a way that the values of tensors cannot change.
_ARITHMETIC = "add sub mul truediv floordiv mod and or xor lshift rshift"
_BINARY = {
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r")),
    "__eq__",
    "__ne__",
    "__lt__",
    "__le__",
    "__gt__",
    "__ge__",
    "__getitem__",
}
REPEATABLE = {
    *_BINARY,
    "__neg__",
    "__invert__",
    "to",
    "cast",
    "load",
    "store",
    "where",
    "minimum",
    "maximum",
    "full",
    "arange",
    "exp",
    "log",
}
_CONSTANTS = (int, bool, str, type(None), float, slice, tl.dtype)


def repeating(builtin: Callable[..., Any]) -> Callable[..., Any]:
    recipes: dict[Hashable, Callable[..., tl.tensor]] = {}

    def call(*args: Any, _semantic: object = None, **kwargs: Any) -> Any:
        key, handles = [*kwargs], []
        for value in (*args, *kwargs.values()):
            if type(value) is tl.tensor:
                key.append(value.type.name)
                handles.append(value.handle)
            else:
                key.append(_describe(value))
        if interpreter_semantic.builder is not interpreter_builder or "" in key:
            return builtin(*args, _semantic=interpreter_semantic, **kwargs)
        if repeat := recipes.get(frozen := tuple(key)):
            return repeat(*handles)
        recipe = _Recipe()
        result = recipe.note(builtin, args, kwargs)
        recipes[frozen] = recipe.repeat
        return result

    def call_operator(left: tl.tensor, right: Any, _semantic: object = None) -> Any:
        """Most calls are of this kind, which is quicker to describe."""
        if interpreter_semantic.builder is interpreter_builder:
            if type(right) is tl.tensor:
                if repeat := recipes.get((left.type.name, right.type.name)):
                    return repeat(left.handle, right.handle)
            elif repeat := recipes.get((left.type.name, _describe(right))):
                return repeat(left.handle)
        return call(left, right)

    return call_operator if builtin.__name__ in _BINARY else call


def _describe(value: Any) -> str:
    """Text, since 1, 1.0 and True are equal and NaN is not. Empty for what is no constant."""
    if type(value) in _CONSTANTS:
        return repr(value)
    if type(value) is tl.constexpr:
        inner = _describe(value.value)
        return inner and "c" + inner
    if isinstance(value, tuple | list):
        items = [_describe(item) for item in value]
        return str(items) if all(items) else ""
    return ""


class _Recipe:
    """Stands in for the builder during one call. A slot holds an argument or a step's result."""

    def __init__(self) -> None:
        self._slots: list[Any] = []
        # (the builder's method, its arguments, and the slots that replace some of them)
        self._steps: list[tuple[Callable[..., Any], tuple[Any, ...], dict[int, int]]] = []

    def note(self, builtin: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tl.tensor:
        args = tuple(map(self._take, args))
        kwargs = {name: self._take(value) for name, value in kwargs.items()}
        inputs = len(self._slots)
        interpreter_semantic.builder = self
        try:
            result = builtin(*args, _semantic=interpreter_semantic, **kwargs)
        finally:
            interpreter_semantic.builder = interpreter_builder
        self.repeat = self._compile(inputs, result)
        return result

    def _compile(self, inputs: int, result: tl.tensor) -> Callable[..., tl.tensor]:
        """The steps as one function of the handles. A loop over them takes longer than they do."""
        scope: dict[str, Any] = {}

        def name(value: object) -> str:
            scope[key := f"fixed{len(scope)}"] = value
            return key

        lines = [f"def repeat({', '.join(f'slot{i}' for i in range(inputs))}):"]
        for slot, (method, args, places) in enumerate(self._steps, inputs):
            operands = (f"slot{places[i]}" if i in places else name(x) for i, x in enumerate(args))
            lines.append(f"slot{slot} = {name(method)}({', '.join(operands)})")
        last = self._slot_of(result.handle)
        handle = f"{name(result.handle)}.clone()" if last is None else f"slot{last}"
        lines += [
            f"result = {name(object.__new__)}({name(tl.tensor)})",
            f"result.__dict__ = {name(vars(tl.tensor(None, result.type)))}.copy()",
            f"result.handle = {handle}",
            "return result",
        ]
        exec("\n    ".join(lines), scope)
        return scope["repeat"]

    def __getattr__(self, name: str) -> Any:
        method = getattr(interpreter_builder, name)

        def step(*args: Any) -> Any:
            result = method(*args)
            slots = [self._slot_of(arg) if type(arg) is TensorHandle else None for arg in args]
            # A step that reads no slot makes a constant, which later steps keep as it is.
            if places := {i: slot for i, slot in enumerate(slots) if slot is not None}:
                self._steps.append((method, args, places))
                self._slots.append(result)
            return result

        return step if callable(method) else method

    def _take(self, value: Any) -> Any:
        """Gives a tensor a handle of its own, so that `x * x` is noted as any product is."""
        if type(value) is not tl.tensor:
            return value
        self._slots.append(TensorHandle(value.handle.data, value.handle.dtype))
        return tl.tensor(self._slots[-1], value.type)

    def _slot_of(self, handle: object) -> int | None:
        return next((i for i, held in enumerate(self._slots) if held is handle), None)
