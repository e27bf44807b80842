"""Brings Triton's interpreter closer to its compiler."""

import ast
import functools
from types import FunctionType
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from vllm_accel.simulator.errors import SimulatorError

_stock_sum = interpreter.ReduceOps.sum
_stock_min_max = interpreter.ReduceOps.min_max


class _Builder(interpreter.InterpreterBuilder):
    """Adds bf16, whose bits the interpreter would treat as integers, and Ascend's faults."""

    def create_lshr(self, left: TensorHandle, right: TensorHandle) -> TensorHandle:
        """Huawei's compiler shifts a vector of uint16 or uint32 as if it were signed."""
        if left.data.size == 1 or left.data.dtype not in (np.uint16, np.uint32):
            return super().create_lshr(left, right)
        shifted = self.create_ashr(left, right)
        return TensorHandle(shifted.data.view(left.data.dtype), left.dtype.scalar)

    def get_bf16(self, value: float) -> TensorHandle:
        return _to_bf16(self.get_fp32(value))

    def cast_impl(self, source: TensorHandle, dtype: tl.dtype) -> TensorHandle:
        if dtype.scalar.is_fp64():
            raise SimulatorError("A Triton kernel converts to fp64, which Ascend lacks.")
        if _holds_bf16(source):
            source = _to_fp32(source)
        if dtype.scalar.is_bf16():
            return _to_bf16(super().cast_impl(source, tl.float32))
        return super().cast_impl(source, dtype)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
        if not _holds_bf16(left):
            return super().binary_op(left, right, op)
        result = super().binary_op(_to_fp32(left), _to_fp32(right), op)
        return result if result.data.dtype == np.bool_ else _to_bf16(result)

    def unary_op(self, operand: TensorHandle, op: Any) -> TensorHandle:
        if not _holds_bf16(operand):
            return super().unary_op(operand, op)
        return _to_bf16(super().unary_op(_to_fp32(operand), op))

    def create_dot(self, left: TensorHandle, right: TensorHandle, *others: Any) -> TensorHandle:
        if _holds_bf16(left):
            left, right = _to_fp32(left), _to_fp32(right)
        return super().create_dot(left, right, *others)


def _holds_bf16(handle: TensorHandle) -> bool:
    return (
        handle.data.itemsize == 2
        and handle.data.dtype == np.uint16
        and handle.dtype.scalar.is_bf16()
    )


def _to_fp32(handle: TensorHandle) -> TensorHandle:
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bf16(handle: TensorHandle) -> TensorHandle:
    bits = handle.data.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    rounded = np.where(np.isnan(handle.data), 0x7FC0, nearest_even)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _sum(reduction: Any, operand: tl.tensor) -> tl.tensor:
    if not operand.dtype.is_bf16():
        return _stock_sum(reduction, operand)
    semantic = interpreter.interpreter_semantic
    return semantic.cast(_stock_sum(reduction, semantic.cast(operand, tl.float32)), tl.bfloat16)


def _min_max(reduction: Any, operand: tl.tensor, val_reduce_op: Any, idx_reduce_op: Any) -> Any:
    """NumPy refuses a block that is all NaN, as a padding row may be. A device does not."""
    best = np.fmax if val_reduce_op is np.nanmax else np.fmin

    def first_best(data: np.ndarray, axis: int, keepdims: bool) -> np.ndarray:
        return np.argmax(data == best.reduce(data, axis, keepdims=True), axis, keepdims=keepdims)

    return _stock_min_max(reduction, operand, best.reduce, idx_reduce_op and first_best)


@functools.cache
def with_interpreted_aliases(kernel: FunctionType) -> FunctionType:
    """The interpreter patches `tl.exp`, and misses a module's earlier `exp = tl.exp`."""
    scope = kernel.__globals__
    aliases = {
        name: getattr(tl, value.__name__)
        for name in kernel.__code__.co_names
        if isinstance(value := scope.get(name), FunctionType)
        and tl.core.is_builtin(value)
        and hasattr(tl, value.__name__)
    }
    return FunctionType(kernel.__code__, scope | aliases) if aliases else kernel


def install() -> None:
    interpreter.ASTTransformer.visit_For = _visit_for
    interpreter.ReduceOps.sum = _sum
    interpreter.ReduceOps.min_max = _min_max
    # The semantic layer holds the builder, so the object has to stay the same one.
    interpreter.interpreter_builder.__class__ = _Builder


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
