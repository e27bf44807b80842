"""What checks use to make inputs, capture graphs and compare results with the CPU's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

DTYPES = (torch.bfloat16, torch.float16)
Result = TypeVar("Result")


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Random values on the CPU."""
    return torch.randn(shape, device="cpu").to(dtype)


def ints(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.tensor(values, dtype=dtype).to(device)


def stand_in(**attributes: object) -> Any:
    """Takes the place of an engine's object. It has only what the code under test reads."""
    return SimpleNamespace(**attributes)


@contextmanager
def case(label: object) -> Iterator[None]:
    """Put `label` into the message of any failure inside, to tell the cases of a check apart."""
    try:
        yield
    except Exception as error:
        error.add_note(f"case: {label}")
        raise


def expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def expect_equal(actual: Tensor, expected: Tensor | Sequence[Any]) -> None:
    actual = actual.cpu()
    wanted = torch.as_tensor(expected, device="cpu").to(actual.dtype)
    torch.testing.assert_close(actual, wanted, atol=0, rtol=0)


def expect_close(actual: Tensor, expected: Tensor, atol: float = 0.04, rtol: float = 0.02) -> None:
    """Element by element. The defaults allow for 16-bit rounding of values near 1."""
    torch.testing.assert_close(actual.cpu().float(), expected.cpu().float(), atol=atol, rtol=rtol)


def expect_rows_close(actual: Tensor, expected: Tensor, limit: float = 0.025) -> None:
    """For matrix products: each row's error, relative to its norm, is below `limit`."""
    expect(actual.shape == expected.shape, f"The shape is {actual.shape}, not {expected.shape}.")
    expected = expected.cpu().float()
    worst = ((actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()
    expect(worst < limit, f"A row is off by {worst:.3g} of its norm, and {limit} is allowed.")


def expect_distribution(tokens: Tensor, probabilities: Tensor) -> None:
    """No token's count is four standard deviations from what `probabilities` predicts."""
    counts = torch.bincount(tokens.cpu().long(), minlength=len(probabilities))
    expect(len(counts) == len(probabilities), f"Token {len(counts) - 1} is beyond the vocabulary.")
    mean = len(tokens) * probabilities
    wrong = (counts - mean).abs() > 4 * (mean * (1 - probabilities)).sqrt()
    found = [
        f"token {token} has probability {probabilities[token]:.3f} and was drawn with "
        f"{counts[token] / len(tokens):.3f}"
        for token in wrong.nonzero().flatten().tolist()[:4]
    ]
    expect(not found, f"In {len(tokens)} draws, {'; '.join(found)}.")


def capture(function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
    """Run `function` once, which compiles its kernels, and then capture it.

    The NPU backend points `torch.cuda`'s graph names at torch_npu.
    """
    function()
    torch.accelerator.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result
