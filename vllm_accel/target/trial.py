"""Runs vLLM's pass and the fused one on the same made-up batches, to compare results and times."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from vllm.utils.math_utils import cdiv

from vllm_accel.backends import timing
from vllm_accel.backends.fused_pass import Attention, Experts, FusedModel
from vllm_accel.target.scratch import PROMPT_LEN, ROWS_WITH_BLOCKS, Engine, Scratch

# Errors relative to a token's norm. Rounding to bf16 adds up to a few percent through a real
# model, and far more for a rare token. The first layer's cache shows it before it has grown.
FIRST_LAYER_ERROR, TYPICAL_ERROR, WORST_ERROR = 0.03, 0.1, 0.5
# A smaller gain is within the noise, and could be a loss at another context length.
MIN_GAIN = 1.02
# With fewer tokens, one near tie between experts would decide the median.
_TOKENS_FOR_A_MEDIAN = 5
# In a real model, about one random token in a hundred lies where any rounding changes its whole
# result. A fault comes back at the same place of the batch, so that is tried with other tokens.
_DRAWS = 3

Forward = Callable[..., Any]  # takes the inputs of a model's `forward` by name


class Verdict(NamedTuple):
    agrees: bool
    error: float  # of the typical token, in the result that differs most
    stock_seconds: float
    fused_seconds: float

    @property
    def wins(self) -> bool:
        return self.agrees and self.fused_seconds * MIN_GAIN < self.stock_seconds


def rounding_step(model: FusedModel) -> float | None:
    """The relative size of the model's coarsest rounding, if its results jump.

    They do where a value tips to the next FP8 value, or a token to another expert.
    """
    layers = model.layers
    fp8_cache = any(
        isinstance(each.mixer, Attention) and each.mixer.cache_scales for each in layers
    )
    if fp8_cache or any(linear.fp8 for layer in layers for linear in layer.linears()):
        return torch.finfo(torch.float8_e4m3fn).eps / 4
    if any(isinstance(layer.ffn, Experts) for layer in layers):
        return torch.finfo(torch.bfloat16).eps
    return None


def agrees(errors: Sequence[torch.Tensor], noise: Sequence[torch.Tensor] | None) -> bool:
    """Each holds the tokens' errors in one result, the first cache first. NaN disagrees.

    Where results jump, two right passes part as far as one does from itself when its input moves
    by one rounding. That is `noise`, and an error of up to twice as much is no disagreement.
    """
    if noise is None:
        first = errors[0].max() <= FIRST_LAYER_ERROR
        noise = [torch.zeros(1) for _ in errors]
    else:
        first = errors[0].median() <= WORST_ERROR / 2
    return bool(first) and all(
        error.median() <= max(TYPICAL_ERROR, 2 * own.median().item())
        and error.max() <= max(WORST_ERROR, 2 * own.max().item())
        for error, own in zip(errors, noise, strict=True)
    )


class Trial:
    def __init__(
        self,
        engine: Engine,
        scratch: Scratch,
        model: FusedModel,
        exactly: Callable[[], AbstractContextManager[None]] | None = None,
    ) -> None:
        """If vLLM's pass has been made coarser, results are compared inside `exactly`."""
        self._engine, self._scratch, self._step = engine, scratch, rounding_step(model)
        self._exactly = exactly

    def compare(self, rows: int, query_len: int, fused: Forward) -> Verdict:
        # Some models treat late positions in a way of their own.
        places = PROMPT_LEN, self._engine.config.model_config.max_model_len
        with self._exactly() if self._exactly else nullcontext():
            found = [self._least_errors(rows, query_len, position, fused) for position in places]
        stock = self._engine.model
        with self._scratch.batch(rows, query_len) as inputs:
            if self._exactly:
                stock(**inputs)  # Its own kernels have yet to run.
            times = timing.time_from_graphs(lambda: stock(**inputs), lambda: fused(**inputs))
        typical = torch.stack([each.median() for errors, _ in found for each in errors]).max()
        return Verdict(all(agrees(*each) for each in found), typical.item(), *times)

    def _least_errors(
        self, rows: int, query_len: int, position: int, fused: Forward
    ) -> tuple[list[torch.Tensor], list[torch.Tensor] | None]:
        """The arguments of `agrees`. Each place of the batch has its least error of any draw."""
        errors, noise = self._errors(rows, query_len, position, fused, draw=0)
        for draw in range(1, _DRAWS):
            if not agrees(errors, noise):
                others, _ = self._errors(rows, query_len, position, fused, draw)
                errors = list(map(torch.minimum, errors, others))  # It keeps a NaN.
        return errors, noise

    def _errors(
        self, rows: int, query_len: int, position: int, fused: Forward, draw: int
    ) -> tuple[list[torch.Tensor], list[torch.Tensor] | None]:
        cached_tokens = min(rows, ROWS_WITH_BLOCKS) * query_len
        batches = cdiv(_TOKENS_FOR_A_MEDIAN, cached_tokens) if self._step else 1
        errors, noise = [], []
        for seed in range(draw * batches, (draw + 1) * batches):
            with self._scratch.batch(rows, query_len, position, seed=seed) as inputs:
                theirs = self._results(self._engine.model, inputs, rows, query_len)
                ours = self._results(fused, inputs, rows, query_len)
                errors.append(_relative_errors(ours, theirs))
                if self._step:
                    moved = self._results(fused, self._moved(inputs, self._step), rows, query_len)
                    noise.append(_relative_errors(moved, ours))
        return _joined(errors), _joined(noise) if noise else None

    def _moved(self, inputs: dict[str, Any], step: float) -> dict[str, Any]:
        if (embeddings := inputs["inputs_embeds"]) is None:
            embeddings = self._engine.model.embed_input_ids(inputs["input_ids"])
        factors = 1 + step * torch.randn(
            embeddings.shape, generator=torch.Generator().manual_seed(0)
        )
        moved = embeddings.float() * factors.to(embeddings.device)
        return inputs | {"inputs_embeds": moved.to(embeddings.dtype)}

    def _results(
        self, forward: Forward, inputs: dict[str, Any], rows: int, query_len: int
    ) -> list[torch.Tensor]:
        """fp32 [tokens, width] each: some layers' new keys and values, and the outputs."""
        self._scratch.clear()
        # Some models add to their embeddings in place.
        embeddings = inputs["inputs_embeds"]
        kept = None if embeddings is None else embeddings.clone()
        output = forward(**inputs)
        hidden_states, tapped = output if isinstance(output, tuple) else (output, [])
        outputs = [each.to(torch.float32, copy=True) for each in (hidden_states, *tapped)]
        if kept is not None:
            embeddings.copy_(kept)
        return self._scratch.written(rows, query_len) + outputs


def _relative_errors(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [
        ((a - b).norm(dim=1) / b.norm(dim=1).clamp(min=1e-30)).cpu()
        for a, b in zip(ours, theirs, strict=True)
    ]


def _joined(draws: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    return [torch.cat(result) for result in zip(*draws, strict=True)]
