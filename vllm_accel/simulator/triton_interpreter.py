"""Brings Triton's interpreter closer to its compiler, and makes it cheaper to call."""

import ast
import functools
from types import SimpleNamespace
from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def install() -> None:
    interpreter.ASTTransformer.visit_For = _visit_for
    interpreter.InterpretedFunction.__call__ = _call_device_function


@functools.cache
def prepare_language() -> None:
    """Points `triton.language` at the interpreter once. Triton does so for every call."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


def _call_device_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.rewrite()(*args, **kwargs)


def _visit_for(transformer: ast.NodeTransformer, loop: ast.For) -> ast.For:
    """The compiler makes a loop variable a tensor, where the interpreter leaves an int."""
    transformer.generic_visit(loop)
    if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in ("range", "tl.range"):
        name = ast.unparse(loop.target)
        conversion = ast.parse(f"{name} = interpreter_semantic.to_tensor({name}, False)").body[0]
        for node in ast.walk(conversion):
            ast.copy_location(node, loop.target)
        loop.body.insert(0, conversion)
    return loop
