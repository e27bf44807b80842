"""Cuts the Python overhead of Triton's interpreter, without changing what it computes.

A real vocabulary is some fifty programs a row, and each builds hundreds of small objects.
"""

import dataclasses
import functools
import operator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from vllm_accel.simulator import triton_arrays, triton_recipes

_stock_numpy_dtype = interpreter._get_np_dtype
_stock_tensor_init = tl.tensor.__init__
_stock_block_init = tl.block_type.__init__
stock_philox = tl.random.philox_impl

# Attributes that depend only on a type, by its name or by its element and shape.
_numpy_dtypes: dict[str, np.dtype] = {}
_tensor_attributes: dict[str, dict[str, Any]] = {}
_block_attributes: dict[tuple[Any, ...], dict[str, Any]] = {}


def install() -> None:
    interpreter.InterpretedFunction.__call__ = _call_device_function
    interpreter._get_np_dtype = _numpy_dtype
    interpreter._patch_attr = _bind_builtin
    triton_arrays.install()
    TensorHandle.__init__ = _init_handle
    TensorHandle.attr = {}  # hints for the compiler, which nothing reads
    tl.tensor.__init__ = _init_tensor
    tl.block_type.__init__ = _init_block_type
    tl.random.philox_impl = _philox
    # These checks cost six operations for each one checked, and only report in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@functools.cache
def prepare_language() -> None:
    """Points `triton.language` at the interpreter once. Triton does so for every call."""
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))


def _call_device_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.rewrite()(*args, **kwargs)


def _bind_builtin(owner: object, name: str, builtin: Any, _: object, scope: Any) -> None:
    semantic = interpreter.interpreter_semantic

    def bound(*args: Any, _semantic: object = None, **kwargs: Any) -> Any:
        return builtin(*args, _semantic=semantic, **kwargs)

    repeatable = name in triton_recipes.REPEATABLE
    scope.set_attr(owner, name, triton_recipes.repeating(builtin) if repeatable else bound)


def _numpy_dtype(dtype: tl.dtype) -> np.dtype:
    if dtype.name not in _numpy_dtypes:
        _numpy_dtypes[dtype.name] = _stock_numpy_dtype(dtype)
    return _numpy_dtypes[dtype.name]


def _init_handle(handle: TensorHandle, data: np.ndarray, dtype: tl.dtype) -> None:
    """Without the interpreter's check of its own item sizes."""
    handle.data = data
    handle.dtype = dtype


def _init_tensor(tensor: tl.tensor, handle: TensorHandle, type: tl.dtype) -> None:
    if type.name not in _tensor_attributes:
        _stock_tensor_init(tensor, None, type)
        _tensor_attributes[type.name] = vars(tensor).copy()
    tensor.__dict__ = _tensor_attributes[type.name].copy()
    tensor.handle = handle


def _init_block_type(block: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    key = element_ty.name, *map(operator.index, shape)
    if key not in _block_attributes:
        _stock_block_init(block, element_ty, shape)
        _block_attributes[key] = vars(block).copy()
    block.__dict__ = _block_attributes[key].copy()


def _philox(*arguments: Any) -> tuple[tl.tensor, ...]:
    """Philox 4x32 (Salmon et al., 2011) on whole arrays: the same bits as Triton's own."""
    *words, rounds = arguments
    if words[0].dtype != tl.uint32 or int(rounds) < 3:  # by then every word has the full shape
        return stock_philox(*arguments)
    c0, c1, c2, c3, k0, k1 = (word.handle.data for word in words)
    for _ in range(rounds):
        first, second = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (
            (second >> 32).astype(np.uint32) ^ c1 ^ k0,
            second.astype(np.uint32),
            (first >> 32).astype(np.uint32) ^ c3 ^ k1,
            first.astype(np.uint32),
        )
        k0, k1 = k0 + np.uint32(0x9E3779B9), k1 + np.uint32(0xBB67AE85)
    is_block = any(word.type.is_block() for word in words)
    result = tl.block_type(tl.uint32, list(c0.shape)) if is_block else tl.uint32
    state = np.broadcast_arrays(c0, c1, c2, c3)
    return tuple(tl.tensor(TensorHandle(word, tl.uint32), result) for word in state)
