"""Refuses a call that breaks a documented rule, and names the page that states it."""

from collections.abc import Collection

import torch

from vllm_accel.simulator.errors import SimulatorError

_PAGES = "github.com/Ascend/op-plugin, docs/zh/custom_APIs/torch_npu"
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
INDICES = (torch.int32, torch.int64)

# Some operators take a dtype as an integer: its place in ATen's `ScalarType`.
_SCALAR_TYPES = {1: torch.int8, 3: torch.int32, 5: torch.float16, 6: torch.float32}
_SCALAR_TYPES |= {12: torch.qint8, 15: torch.bfloat16}


def dtype_of(code: int | None) -> torch.dtype | None:
    return None if code is None else _SCALAR_TYPES[code]


def is_dense(matrices: torch.Tensor) -> bool:
    return matrices.is_contiguous() or matrices.mT.is_contiguous()


class Rules:
    """The rules of one operator."""

    def __init__(self, operator: str, *, beta: bool = False, source: str = "") -> None:
        """`source` is the repository and folder on GitHub, for an operator that has no page."""
        self._operator = operator
        prefix = "\uff08beta\uff09" if beta else ""
        page = f"{_PAGES}/{prefix}torch_npu-{operator}.md"
        self._page = f"github.com/{source}" if source else page

    def require(self, holds: object, rule: str) -> None:
        if not holds:
            raise SimulatorError(f"{self._operator}: {rule}. See {self._page}")

    def simulated(self, holds: object, feature: str) -> None:
        """For what the device can do and the simulator cannot."""
        if not holds:
            raise SimulatorError(f"{self._operator}: {feature} is not simulated.")

    def no_others(self, arguments: Collection[str]) -> None:
        self.simulated(not arguments, " and ".join(f"`{name}`" for name in arguments))

    def dtype(self, allowed: Collection[torch.dtype], **tensors: torch.Tensor) -> None:
        for name, tensor in tensors.items():
            if tensor.dtype not in allowed:
                wanted = " or ".join(map(str, allowed))
                self.require(False, f"`{name}` must be {wanted}, not {tensor.dtype}")

    def contiguous(self, **tensors: torch.Tensor) -> None:
        for name, tensor in tensors.items():
            self.require(tensor.is_contiguous(), f"`{name}` must be contiguous")
