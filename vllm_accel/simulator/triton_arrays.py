"""The interpreter's commonest array operations, without NumPy's Python-level helpers.

Blocks are small, so `np.full` or `np.broadcast_to` takes longer to start than to run.
"""

import functools
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def install() -> None:
    InterpreterBuilder.binary_op = _binary_op
    InterpreterBuilder.create_addptr = _add_to_pointer
    InterpreterBuilder.create_broadcast = _broadcast
    InterpreterBuilder.create_expand_dims = _expand_dims
    InterpreterBuilder.create_load = _load
    InterpreterBuilder.create_splat = _splat
    InterpreterBuilder.create_store = _store


def _binary_op(_builder: Any, left: TensorHandle, right: TensorHandle, op: Any) -> TensorHandle:
    data, dtype = op(left.data, right.data), left.dtype.scalar
    # Only a result that NumPy has widened can be too wide for its type.
    if data.itemsize > left.data.itemsize and not interpreter._validate_np_data_size(data, dtype):
        data = data.astype(interpreter._get_np_dtype(dtype))
    return TensorHandle(data, dtype)


@functools.cache
def _element_bytes(bits: int) -> np.ndarray:
    """An array, because NumPy would convert a number at each use."""
    return np.array(max(1, bits // 8), np.uint64)


def _add_to_pointer(_builder: Any, pointers: TensorHandle, offsets: TensorHandle) -> TensorHandle:
    size = _element_bytes(pointers.get_element_ty().primitive_bitwidth)
    return TensorHandle(pointers.data + size * offsets.data.astype(np.uint64), pointers.dtype)


def _broadcast(_builder: Any, block: TensorHandle, shape: Any) -> TensorHandle:
    data = np.empty(shape, block.data.dtype)
    data[...] = block.data
    return TensorHandle(data, block.dtype.scalar)


def _splat(_builder: Any, block_type: tl.block_type, scalar: TensorHandle) -> TensorHandle:
    data = np.empty(block_type.shape, interpreter._get_np_dtype(scalar.dtype))
    data[...] = scalar.data
    return TensorHandle(data, scalar.dtype.scalar)


def _expand_dims(_builder: Any, block: TensorHandle, axis: int) -> TensorHandle:
    shape = block.data.shape
    return TensorHandle(block.data.reshape(*shape[:axis], 1, *shape[axis:]), block.dtype.scalar)


@functools.cache
def _everywhere(shape: tuple[int, ...]) -> TensorHandle:
    return TensorHandle(np.ones(shape, bool), tl.int1)


@functools.cache
def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.zeros(shape, dtype)


def _load(_builder: Any, pointers: TensorHandle, *_hints: object) -> TensorHandle:
    element, shape = pointers.get_element_ty(), pointers.data.shape
    dtype = interpreter._get_np_dtype(element)
    mask, unused = _everywhere(shape).data, _zeros(shape, dtype)
    return TensorHandle(interpreter._interpreter.load(pointers.data, mask, unused, dtype), element)


def _store(builder: Any, pointers: TensorHandle, value: TensorHandle, *_hints: object) -> None:
    builder.create_masked_store(pointers, value, _everywhere(pointers.data.shape), None, None)
