"""Refuses a call that breaks a documented rule, and names the page that states it."""

from collections.abc import Collection

import torch

from vllm_accel.simulator.errors import SimulatorError

_PAGES = "github.com/Ascend/op-plugin, docs/zh/custom_APIs/torch_npu"
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)


class Rules:
    """The rules of one operator."""

    def __init__(self, operator: str, *, beta: bool = False) -> None:
        self._operator = operator
        prefix = "\uff08beta\uff09" if beta else ""
        self._page = f"{_PAGES}/{prefix}torch_npu-{operator}.md"

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            raise SimulatorError(f"{self._operator}: {rule}. See {self._page}")

    def simulated(self, holds: object, feature: str) -> None:
        """For what the device can do and the simulator cannot."""
        if not holds:
            raise SimulatorError(f"{self._operator}: {feature} is not simulated.")

    def dtype(self, allowed: Collection[torch.dtype], **tensors: torch.Tensor) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype not in allowed:
                wanted = " or ".join(map(str, allowed))
                self.require(False, f"`{name}` must be {wanted}, not {tensor.dtype}")

    def contiguous(self, **tensors: torch.Tensor) -> None:
        for name, tensor in tensors.items():
            self.require(tensor.is_contiguous(), f"`{name}` must be contiguous")
