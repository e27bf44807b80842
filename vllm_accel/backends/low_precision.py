"""A weight's low-precision copy: the interface, and the rounding that all devices share."""

from abc import ABC, abstractmethod

import torch

# Rounding works in fp32 on this many weights at a time.
_CHUNK = 1 << 24
# Shares of a group's peak to try as the end of its range. Few levels gain from clipping.
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)


class LowPrecisionMatmul(ABC):
    """Stands in for `x @ weight.T`, and reads fewer bytes. `weight` is [outputs, inputs]."""

    bits: int

    @abstractmethod
    def __init__(self, weight: torch.Tensor, sensitive: bool = False) -> None:
        """Copy `weight`, which must be supported. A `sensitive` one gets 8 bits or more."""

    @staticmethod
    @abstractmethod
    def unsupported_reason(inputs: int, dtype: torch.dtype) -> str | None:
        """Why the kernel cannot take such a weight, if it cannot."""

    @abstractmethod
    def load(self, weight: torch.Tensor, first_row: int = 0) -> None:
        """Copy new values in place, so that captured graphs see them.

        `weight` may be a part of the rows, which starts at a multiple of 64.
        """

    @abstractmethod
    def choose_row_limit(self, original: torch.Tensor) -> int:
        """Before capture, find the most rows for which the copy is faster than `original`."""

    @abstractmethod
    def __call__(self, x: torch.Tensor, original: torch.Tensor | None = None) -> torch.Tensor:
        """[rows, inputs] to [rows, outputs].

        Many rows are bound by compute, and there the `original` weight is faster and exact.
        """


def round_weight(weight: torch.Tensor, bits: int, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Signed int8 codes of `weight`'s shape, and a scale for each `group` of a row's inputs."""
    groups = weight.detach().reshape(-1, group)
    chunks = [_round_groups(chunk, bits) for chunk in groups.split(max(1, _CHUNK // group))]
    codes, scales = map(torch.cat, zip(*chunks, strict=True))
    return codes.view(weight.shape), scales.view(len(weight), -1)


def _round_groups(groups: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, lowest = groups.float(), -(1 << bits - 1)
    low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    # There is one more negative code than positive, so the scale's sign gives it to the peak.
    widest = torch.where(-low > high, low, high) / lowest

    def codes_for(scale: torch.Tensor) -> torch.Tensor:
        return (values / scale.masked_fill(scale == 0, 1)).round_().clamp_(lowest, -lowest - 1)

    def error_of(scale: torch.Tensor) -> torch.Tensor:
        return codes_for(scale).mul_(scale).sub_(values).square_().sum(1, keepdim=True)

    best = widest.to(groups.dtype)
    if bits < 8:
        least = error_of(best)
        for clip in _CLIPS[1:]:
            scale = (widest * clip).to(groups.dtype)
            error = error_of(scale)
            best, least = torch.where(error < least, scale, best), torch.minimum(error, least)
    return codes_for(best).to(torch.int8), best
