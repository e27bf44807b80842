"""Runs vLLM's pass and the fused one on the same made-up batch, to compare results and times."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.utils.math_utils import cdiv
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.backends import timing

# The context is one block that the model itself wrote, over and over. That takes no memory, and
# keeps the model's states near those of real text, where rounding errors grow little.
PROMPT_LEN, CONTEXT_LEN = 16, 1024
_PROMPT_BLOCK = 1
# Further rows repeat these, and write the same values to the same slots.
DISTINCT_ROWS = 3
# Errors relative to a token's norm. Rounding to bf16 adds up to a few percent through a real
# model, and far more for a rare token. The first layer's cache shows it before it has grown.
FIRST_LAYER_ERROR, TYPICAL_ERROR, WORST_ERROR = 0.03, 0.1, 0.5
# A smaller gain is within the noise, and could be a loss at another context length.
MIN_GAIN = 1.02

Forward = Callable[..., Any]  # takes the inputs of a model's `forward` by name


class Verdict(NamedTuple):
    agrees: bool
    error: float  # of the typical token, in the result that differs most
    stock_seconds: float
    fused_seconds: float

    @property
    def wins(self) -> bool:
        return self.agrees and self.fused_seconds * MIN_GAIN < self.stock_seconds


class Trial:
    """Use it inside `scratch_cache`. It overwrites the runner's input buffers, as capture does."""

    def __init__(self, runner: GPUModelRunner, attentions: Sequence[Attention]) -> None:
        self._runner, self._attentions = runner, attentions
        self._block_size: int = attentions[0].kv_cache.shape[2]

    @contextmanager
    def scratch_cache(self, max_query_len: int) -> Iterator[None]:
        """vLLM may have mapped no more of its own cache than the null block at this point."""
        real = [attention.kv_cache for attention in self._attentions]
        blocks = _PROMPT_BLOCK + 1 + DISTINCT_ROWS * cdiv(max_query_len, self._block_size)
        try:
            for attention, cache in zip(self._attentions, real, strict=True):
                order = sorted(range(cache.dim()), key=cache.stride, reverse=True)
                attention.kv_cache = torch.empty_permuted(
                    (blocks, *cache.shape[1:]), order, dtype=cache.dtype, device=cache.device
                ).zero_()
            length = min(PROMPT_LEN, self._block_size, self._runner.max_num_tokens)
            with self.batch(1, min(length, self._runner.max_model_len), prompt=True) as inputs:
                self._runner.model(**inputs)
            yield
        finally:
            for attention, cache in zip(self._attentions, real, strict=True):
                attention.kv_cache = cache
            for table in self._runner.block_tables.input_block_tables:
                table.zero_()

    @contextmanager
    def batch(self, rows: int, query_len: int, prompt: bool = False) -> Iterator[dict[str, Any]]:
        """Fill the input buffers and set the forward context. Yields the model's inputs."""
        runner, size, tokens = self._runner, self._block_size, rows * query_len
        context = 0 if prompt else min(CONTEXT_LEN, runner.max_model_len - query_len) // size * size
        batch = InputBatch.make_dummy(rows, tokens, runner.input_buffers, query_len, False)
        batch.seq_lens += context
        batch.seq_lens_cpu_upper_bound += context

        kind, offsets = torch.arange(rows) % DISTINCT_ROWS, torch.arange(query_len)
        seeded, vocab_size = torch.Generator().manual_seed(tokens), runner.vocab_size
        ids = torch.randint(vocab_size, (DISTINCT_ROWS, query_len), generator=seeded)
        batch.input_ids.copy_(ids[kind].flatten())
        batch.positions.copy_((min(context, PROMPT_LEN) + offsets).repeat(rows))
        count = cdiv(query_len, size)
        blocks = _PROMPT_BLOCK + (not prompt) + kind[:, None] * count + torch.arange(count)
        tables = runner.block_tables.get_dummy_block_tables(rows)
        for table in tables:
            table[:, : context // size] = _PROMPT_BLOCK
            table[:, context // size : context // size + count].copy_(blocks)
        slots = runner.block_tables.get_dummy_slot_mappings(tokens)
        slots.copy_((blocks[:, :1] * size + offsets).flatten())

        mode = CUDAGraphMode.NONE if prompt else CUDAGraphMode.FULL
        cache = runner.kv_cache_config
        with set_forward_context(
            runner.model_state.prepare_attn(batch, mode, tables, slots, runner.attn_groups, cache),
            runner.vllm_config,
            num_tokens=tokens,
            slot_mapping=build_slot_mappings_by_layer(slots, cache),
            is_padding=batch.is_padding,
        ):
            # The compiled model takes whichever of the two it was traced with.
            embeds = None
            if runner.uses_inputs_embeds:
                embeds = runner.model_state.dummy_inputs_embeds(tokens, batch.input_ids)
            yield {
                "input_ids": batch.input_ids if embeds is None else None,
                "positions": batch.positions,
                "inputs_embeds": embeds,
                "intermediate_tensors": None,
            }

    def compare(self, rows: int, query_len: int, fused: Forward) -> Verdict:
        stock = self._runner.model
        with self.batch(rows, query_len) as inputs:
            theirs, ours = self._results(stock, inputs), self._results(fused, inputs)
            times = timing.time_from_graphs(lambda: stock(**inputs), lambda: fused(**inputs))
        errors = [_errors(a, b) for a, b in zip(ours, theirs, strict=True)]
        typical = torch.stack([each.median() for each in errors]).max().item()
        # Written so that NaN disagrees.
        agrees = (
            errors[0].max().item() <= FIRST_LAYER_ERROR
            and typical <= TYPICAL_ERROR
            and torch.cat(errors).max().item() <= WORST_ERROR
        )
        return Verdict(agrees, typical, *times)

    def _results(self, forward: Forward, inputs: dict[str, Any]) -> list[torch.Tensor]:
        """[tokens, width] each: the first and last layers' new keys and values, and the outputs."""
        caches = [self._attentions[end].kv_cache[_PROMPT_BLOCK + 1 :] for end in (0, -1)]
        for cache in caches:
            cache.zero_()
        output = forward(**inputs)
        hidden_states, tapped = output if isinstance(output, tuple) else (output, [])
        written = [cache.transpose(1, 2).flatten(2).flatten(0, 1) for cache in caches]
        return [each.float() for each in (*written, hidden_states, *tapped)]


def _errors(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """For each token but those that are zero on both sides, as unused slots are."""
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1)
    used = ours.any(1) | theirs.any(1)
    return errors[used] if used.any() else errors.new_zeros(1)
