"""Puts the fused pass into the graphs that vLLM captures of the target."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from vllm_accel.target.target import FusedTarget


class PassSwitch(torch.nn.Module):
    """Takes the model's place during capture, so vLLM still prepares inputs and stores outputs."""

    def __init__(self, model: torch.nn.Module, fused: FusedTarget) -> None:
        super().__init__()
        self.model = model
        self._fused = fused
        self._instead: Callable[..., Any] | None = None

    def forward(self, **inputs: Any) -> Any:
        return (self._instead or self.model)(**inputs)

    @contextmanager
    def to_fused(self, query_len: int, ancestors: torch.Tensor | None) -> Iterator[None]:
        self._instead = partial(self._fused.forward, query_len, ancestors)
        try:
            yield
        finally:
            self._instead = None
