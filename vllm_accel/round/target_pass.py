"""What the fast path needs from the target model."""

from typing import Protocol

import torch

from vllm_accel.round.shape import RoundShape


class TargetPass(Protocol):
    """The target's forward pass over vLLM's input buffers, captured for some decode shapes."""

    def shapes(self) -> list[RoundShape]:
        """Every shape that `replay` takes, widest first."""

    def smallest_chain(self, num_reqs: int, query_len: int, num_loras: int) -> RoundShape | None:
        """The shape that holds such a batch with the least padding, if any does."""

    def replay(self, shape: RoundShape) -> None: ...

    def outputs(self, num_tokens: int) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """What `replay` writes: the last hidden states, and those that the drafter taps."""
