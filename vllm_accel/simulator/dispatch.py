"""Turns a CPU function into an asynchronous device operator.

At launch the operator checks its arguments, allocates its results on the device and queues a
kernel. Shapes come from the operator's own meta kernel, so nothing needs the data yet.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch_npu

from vllm_accel.simulator import runtime
from vllm_accel.simulator.errors import SimulatorError
from vllm_accel.simulator.randomness import seeded
from vllm_accel.simulator.tensors import (
    alias,
    check_dtype,
    describe,
    freeze,
    on_npu,
    tensors_in,
    to_meta,
)

_MAX_PLANS = 4096  # for each operator
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


@dataclass(frozen=True)
class _Plan:
    """What is the same for all calls whose arguments have the same description."""

    device: int | None  # None: the current one
    waits: bool  # the host reads device data first
    results: Any = None  # meta tensors, in the structure that the operator returns
    on_host: bool = False  # the shapes of the results depend on the data


class DeviceOperator:
    """`op` on the simulated device, computed by `compute` after `check` accepts the arguments."""

    def __init__(
        self,
        op: torch._ops.OpOverload,
        compute: Callable[..., Any] | None = None,
        check: Callable[..., None] | None = None,
        meta: Callable[..., Any] | None = None,  # where the operator's own is missing or wrong
    ) -> None:
        self._meta = meta or op
        self._op = op
        self._name = op.name()
        self._compute = compute or op
        self._check = check
        arguments = op._schema.arguments
        self._names = [argument.name for argument in arguments]
        self._written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self._outs = [argument.name for argument in arguments if argument.is_out]
        self._allocates = any(not result.alias_info for result in op._schema.returns)
        self._random = torch.Tag.nondeterministic_seeded in op.tags
        self._plans: dict[Hashable, _Plan] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = (
            describe(args),
            tuple(kwargs),
            describe(list(kwargs.values())),
            torch.get_default_dtype(),
        )
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[key] = self._plan(args, kwargs)
        device = torch_npu.npu.current_device() if plan.device is None else plan.device
        if plan.waits:
            runtime.wait_for_stream(device)
        if plan.on_host:
            return self._run_on_host(args, kwargs, device)
        if self._outs and plan.results is not None:
            outs = tensors_in([kwargs[name] for name in self._outs])
            for out, wanted in zip(outs, tensors_in(plan.results), strict=True):
                if out.shape != wanted.shape:
                    out.resize_(wanted.shape)

        kernel = self._bind(args, kwargs)
        if not self._allocates:
            runtime.launch(self._name, kernel, device)
            return self._written_arguments(args, kwargs)
        results = _map(functools.partial(_allocate, device), plan.results)
        targets = [alias(tensor) for tensor in tensors_in(results)]

        def compute_and_store() -> None:
            for target, value in zip(targets, tensors_in(kernel()), strict=True):
                target.copy_(value)

        runtime.launch(self._name, compute_and_store, device)
        return results

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        frozen_args = freeze(args)
        frozen_kwargs = {name: freeze(value) for name, value in kwargs.items()}

        def kernel() -> Any:
            return self._compute(*frozen_args, **frozen_kwargs)

        return seeded(kernel, [*args, *kwargs.values()]) if self._random else kernel

    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Plan:
        waits = False
        for name, value in self._by_name(args, kwargs).items():
            for tensor in tensors_in(value):
                # Indices may come from the host, and a mask has to be counted there.
                if name == "indices" and "index" in self._name:
                    waits |= tensor.dtype == torch.bool or (tensor.is_cpu and tensor.dim() > 0)
                elif tensor.dim() and not on_npu(tensor):
                    raise SimulatorError(
                        f"{self._name}: `{name}` is on {tensor.device}, and must be on the NPU."
                    )
        device = self._device_of([*args, *kwargs.values()])
        if self._check:
            self._check(*args, **kwargs)
        if not self._allocates and not self._outs:
            return _Plan(device, waits)
        try:
            results = self._meta(*to_meta(args), **{k: to_meta(v) for k, v in kwargs.items()})
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or _DATA_DEPENDENT & set(self._op.tags):
                return _Plan(device, waits=True, on_host=True)
            raise
        for tensor in tensors_in(results):
            check_dtype(tensor.dtype)
        return _Plan(device, waits, results)

    def _device_of(self, arguments: list[Any]) -> int | None:
        devices = {tensor.device.index for tensor in tensors_in(arguments) if on_npu(tensor)}
        if len(devices) > 1:
            raise SimulatorError(f"{self._name}: its arguments are on NPUs {sorted(devices)}.")
        named = (value.index for value in arguments if isinstance(value, torch.device))
        return next(named, min(devices, default=None))

    def _run_on_host(self, args: tuple[Any, ...], kwargs: dict[str, Any], device: int) -> Any:
        # Fresh `out` tensors, because an alias cannot be resized.
        outs = {name: torch.empty(0, dtype=kwargs[name].dtype, device="cpu") for name in self._outs}
        with torch.inference_mode():
            results = self._bind(args, kwargs | outs)()
        if not self._outs:
            return _map(lambda tensor: tensor.to(f"npu:{device}"), results)
        for name, value in zip(self._outs, tensors_in(results), strict=True):
            kwargs[name].resize_(value.shape).copy_(value)
        return self._written_arguments(args, kwargs)

    def _written_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._op._schema.returns:
            return None
        arguments = self._by_name(args, kwargs)
        written = tuple(arguments[name] for name in self._outs or self._written)
        return written[0] if len(self._op._schema.returns) == 1 else written

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._names, args, strict=False)) | kwargs


def _allocate(device: int, meta: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=f"npu:{device}")


def _map(function: Callable[[torch.Tensor], torch.Tensor], results: Any) -> Any:
    if isinstance(results, list | tuple):
        mapped = [_map(function, result) for result in results]
        return mapped if isinstance(results, list) else tuple(mapped)
    return function(results) if isinstance(results, torch.Tensor) else results
