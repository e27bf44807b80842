"""Made-up decode batches on caches of their own, for either pass to run before capture."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import set_forward_context
from vllm.utils.math_utils import cdiv
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.backends.fused_pass import cache_view
from vllm_accel.target.families import Reading

# The context is a few tokens that the model itself wrote, over and over. That takes no memory, and
# keeps the model's states near those of real text, where rounding errors grow little.
PROMPT_LEN, CONTEXT_LEN = 16, 1024
# The first rows have blocks of their own. The others write to a block that nobody reads, and read
# the blocks of the first in place of their own.
ROWS_WITH_BLOCKS = 3
_UNREAD_BLOCK, _PROMPT_BLOCK, _FIRST_OWN_BLOCK = 1, 2, 3


class Engine(NamedTuple):
    """The parts of vLLM's that a pass of its model needs."""

    config: VllmConfig
    model: Any
    model_state: Any
    input_buffers: InputBuffers
    block_tables: BlockTables
    attn_groups: list[list[AttentionGroup]]
    kv_cache_config: KVCacheConfig
    uses_inputs_embeds: bool


def _zeros_like(cache: torch.Tensor, blocks: int) -> torch.Tensor:
    order = sorted(range(cache.dim()), key=cache.stride, reverse=True)
    shape = (blocks, *cache.shape[1:])
    return torch.empty_permuted(shape, order, dtype=cache.dtype, device=cache.device).zero_()


def _at(cache: torch.Tensor, slots: torch.Tensor) -> tuple[torch.Tensor, slice, torch.Tensor]:
    """The index that gives [slots, kv_heads, 2 * head_size]."""
    return slots // cache.shape[2], slice(None), slots % cache.shape[2]


class Scratch:
    """Use it inside `caches`. It overwrites the input buffers, as capture does."""

    def __init__(self, engine: Engine, reading: Reading) -> None:
        self._engine, self._attentions = engine, reading.attentions
        self._delta_nets = reading.delta_nets
        first, groups = reading.attentions[0], engine.kv_cache_config.kv_cache_groups
        group = next(index for index, g in enumerate(groups) if first.layer_name in g.layer_names)
        self._block_size: int = engine.block_tables.block_sizes[group]
        # FlashInfer takes few sizes, so its caches may hold each block as several smaller ones.
        self._parts: int = self._block_size // first.kv_cache.shape[2]
        self._max_model_len = engine.config.model_config.max_model_len

    @contextmanager
    def caches(self, max_query_len: int, max_tokens: int) -> Iterator[None]:
        """vLLM may have mapped no more of its own cache than the null block at this point."""
        layers = [*self._attentions, *self._delta_nets]
        real = [layer.kv_cache for layer in layers]
        blocks = _FIRST_OWN_BLOCK + ROWS_WITH_BLOCKS * self._own_blocks(max_query_len)
        try:
            for attention in self._attentions:
                attention.kv_cache = _zeros_like(attention.kv_cache, blocks * self._parts)
            if self._delta_nets:
                # States are large, so each layer goes on from the state that the last one left.
                first = self._delta_nets[0].kv_cache
                states = tuple(_zeros_like(state, 1 + max_tokens) for state in first)
                for delta_net in self._delta_nets:
                    delta_net.kv_cache = states
            self._write_context()
            yield
        finally:
            for layer, cache in zip(layers, real, strict=True):
                layer.kv_cache = cache
            for table in self._engine.block_tables.input_block_tables:
                table.zero_()

    def _write_context(self) -> None:
        budget = self._engine.config.scheduler_config.max_num_batched_tokens
        length, steps = min(PROMPT_LEN, self._block_size, budget, self._max_model_len), 1
        if self._delta_nets:  # Their kernels for a prompt would take long to compile.
            length, steps = 1, 4
        slots = torch.arange(self._block_size)
        for step in range(steps):
            with self.batch(1, length, first_position=step, context=0, seed=-1 - step) as inputs:
                self._engine.model(**inputs)
            own = slots[step::steps]
            for cache in (attention.kv_cache for attention in self._attentions):
                written = cache[_at(cache, _FIRST_OWN_BLOCK * self._block_size + own % length)]
                cache[_at(cache, _PROMPT_BLOCK * self._block_size + own)] = written

    def clear(self) -> None:
        """Forget what the last pass wrote."""
        for attention in self._attentions:
            blocks = attention.kv_cache.unflatten(0, (-1, self._parts))
            blocks[_FIRST_OWN_BLOCK:] = blocks[_PROMPT_BLOCK].clone()
        for delta_net in self._delta_nets[:1]:
            for state in delta_net.kv_cache:
                state.zero_()

    def written(self, rows: int, query_len: int) -> list[torch.Tensor]:
        """fp32 [tokens, width] each: new keys and values of the first, second and last cache."""
        context = min(CONTEXT_LEN, self._max_model_len - query_len)
        slots = self._slots(min(rows, ROWS_WITH_BLOCKS), query_len, context).flatten()
        return [
            cache_view(attention).float()[_at(attention.kv_cache, slots)].flatten(1)
            for attention in (*self._attentions[:2], self._attentions[-1])
        ]

    def _own_blocks(self, query_len: int) -> int:
        """The first may begin with the end of the context."""
        return cdiv(self._block_size - 1 + query_len, self._block_size)

    def _slots(self, rows: int, query_len: int, context: int) -> torch.Tensor:
        """[rows, query_len]: the slots that each row reads as its new tokens'."""
        owner = torch.arange(rows)[:, None] % ROWS_WITH_BLOCKS
        first_block = _FIRST_OWN_BLOCK + owner * self._own_blocks(query_len)
        return first_block * self._block_size + context % self._block_size + torch.arange(query_len)

    @contextmanager
    def batch(
        self,
        rows: int,
        query_len: int,
        first_position: int = PROMPT_LEN,
        context: int = CONTEXT_LEN,
        seed: int = 0,
    ) -> Iterator[dict[str, Any]]:
        """Fill the input buffers and set the forward context. Yields the model's inputs."""
        engine, tokens = self._engine, rows * query_len
        room = self._max_model_len - query_len
        mode = CUDAGraphMode.FULL if context else CUDAGraphMode.NONE
        context = min(context, room)
        batch = InputBatch.make_dummy(rows, tokens, engine.input_buffers, query_len, False)
        batch.seq_lens += context
        batch.seq_lens_cpu_upper_bound += context
        if self._delta_nets and query_len > 1:
            batch.num_draft_tokens_per_req = batch.num_scheduled_tokens - 1
        vocab_size = engine.config.model_config.get_vocab_size()
        seeded = torch.Generator().manual_seed(seed)
        batch.input_ids.copy_(torch.randint(vocab_size, (tokens,), generator=seeded))
        batch.positions.copy_((min(first_position, room) + torch.arange(query_len)).repeat(rows))
        tables, slots = self._fill_tables(rows, query_len, context)

        cache = engine.kv_cache_config
        with set_forward_context(
            engine.model_state.prepare_attn(batch, mode, tables, slots, engine.attn_groups, cache),
            engine.config,
            num_tokens=tokens,
            slot_mapping=build_slot_mappings_by_layer(slots, cache),
            is_padding=batch.is_padding,
        ):
            yield self._inputs(batch)

    def _fill_tables(
        self, rows: int, query_len: int, context: int
    ) -> tuple[tuple[torch.Tensor, ...], torch.Tensor]:
        engine, size, read = self._engine, self._block_size, self._slots(rows, query_len, context)
        first, end = context // size, cdiv(context + query_len, size)
        recurrent = {delta_net.prefix for delta_net in self._delta_nets}
        attending = {attention.layer_name for attention in self._attentions}
        tables = engine.block_tables.get_dummy_block_tables(rows)
        for table, group in zip(tables, engine.kv_cache_config.kv_cache_groups, strict=True):
            if recurrent.intersection(group.layer_names):
                # A state for each token, from whichever column vLLM begins at.
                columns = torch.arange(table.shape[1]) % query_len
                table.copy_(1 + torch.arange(rows)[:, None] * query_len + columns)
            elif attending.intersection(group.layer_names):
                table[:, :first] = _PROMPT_BLOCK
                table[:, first:end].copy_(read[:, :1] // size + torch.arange(end - first))
        written = read.clone()
        written[ROWS_WITH_BLOCKS:] = _UNREAD_BLOCK * size + read[ROWS_WITH_BLOCKS:] % size
        slots = engine.block_tables.get_dummy_slot_mappings(rows * query_len)
        return tables, slots.copy_(written.flatten())

    def _inputs(self, batch: InputBatch) -> dict[str, Any]:
        state, positions, embeds = self._engine.model_state, batch.positions, None
        # The compiled model takes whichever of the two it was traced with.
        if self._engine.uses_inputs_embeds:
            embeds = state.dummy_inputs_embeds(batch.num_tokens, batch.input_ids)
        if state.rope_state is not None:
            positions = state.rope_state.get_positions(batch.num_tokens)
            for axis, row in enumerate(positions):  # as unlike as an image's can be
                row.copy_(batch.positions // (axis + 1))
        return {
            "input_ids": batch.input_ids if embeds is None else None,
            "positions": positions,
            "inputs_embeds": embeds,
            "intermediate_tensors": None,
        }
