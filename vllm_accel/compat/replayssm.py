"""Patches of vLLM's ReplaySSM for Gated DeltaNet.

A request has one recurrent state, and a ring of the updates since that state was written. Two
counters in each layer's page say which rows of the ring are live, and the runner advances them.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from vllm_accel.compat.patching import patched

if TYPE_CHECKING:
    from torch import Tensor


class Given(int):
    """A value from the command line, which may equal vLLM's default."""


class _Switch(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        super().__call__(parser, namespace, values, option)
        setattr(namespace, self.dest, getattr(namespace, self.dest) or Given(False))


def mark_given_flags(parser: argparse.ArgumentParser) -> None:
    """Let `--no-use-replayssm` and `--replayssm-buffer-len 16` be told from no flag at all.

    This can go when their defaults in `EngineArgs` are None.
    """
    actions = parser._option_string_actions
    if "--use-replayssm" in actions:
        actions["--use-replayssm"].__class__ = _Switch
        actions["--replayssm-buffer-len"].type = Given


@contextmanager
def capturable_prefill_mask() -> Iterator[None]:
    """Let a graph capture the mask of the rows that ran as prompts, in a batch that has none.

    vLLM uploads it from a temporary host buffer, which a replay would read after it was freed.
    This can go when the model state keeps that buffer.
    """
    from vllm.v1.worker.gpu.model_states import mamba_hybrid

    def no_rows(mask: "Tensor", out: "Tensor") -> "Tensor":
        assert not mask.any(), "not a uniform decode batch"
        return out.zero_()

    with patched(mamba_hybrid, "async_tensor_h2d", no_rows):
        yield


def verify_with(verify: Callable[..., None]) -> None:
    """Put our recurrent kernel in the place of vLLM's, in its layers and in its warm-up.

    vLLM sizes its kernel for the ceiling, so a step at depth 0 does the sums of the deepest. And a
    step that writes the states takes twice as long as one that only reads them. This can go when
    benchmarks/replayssm.py shows no gain.
    """
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
    from vllm.model_executor.layers.mamba.ops import gdn_replayssm

    gdn_replayssm.gdn_replayssm_verify = qwen_gdn_linear_attn.gdn_replayssm_verify = verify


def mend_commits(model_state: Any, query_start_loc: "Tensor") -> None:
    """Mend two faults in how a hybrid's model state commits a step to its rings.

    It takes the rows' lengths from the last `prepare_attn`, which a replay does not call. They
    are always in the runner's `query_start_loc`. This can go when the commit is given the batch.

    A prompt's chunk of one token runs as a decode, and leaves its update in the ring. The next
    chunk reads the state alone and empties the ring, so that token would be forgotten. This can go
    when a prefill reads the ring.
    """
    preprocess: Callable[..., None] = model_state.preprocess_state
    postprocess: Callable[..., None] = model_state.postprocess_state
    prompt_rows: list[int] = []

    def note_prompt_rows(batch: Any, *args: Any, **kwargs: Any) -> None:
        runs_as_decode = batch.prefill_runs_as_decode_np
        prompt_rows[:] = [] if runs_as_decode is None else runs_as_decode.nonzero()[0].tolist()
        preprocess(batch, *args, **kwargs)

    def commit(idx_mapping: "Tensor", *args: Any, **kwargs: Any) -> None:
        model_state._replayssm_query_start_loc = query_start_loc
        postprocess(idx_mapping, *args, **kwargs)
        if prompt_rows:
            _fold_rings(model_state, idx_mapping, prompt_rows)
            prompt_rows.clear()

    model_state.preprocess_state, model_state.postprocess_state = note_prompt_rows, commit


def _fold_rings(model_state: Any, idx_mapping: "Tensor", batch_rows: list[int]) -> None:
    """Add these rows' rings to their states, in place, with the prefix cache's kernel."""
    import torch
    from vllm.utils.torch_utils import async_tensor_h2d

    rings, count = model_state._mamba_ctx.replayssm, len(batch_rows)
    rows = async_tensor_h2d(batch_rows, idx_mapping.device, torch.int64)
    columns = torch.zeros_like(rows)
    if model_state.prefix_caching:
        columns = model_state._mamba_state_idx_gpu[idx_mapping[rows]].long()
    # [layers, count] The layers of a group share a block table.
    blocks = torch.stack([table[rows, columns] for table in rings.block_tables])
    blocks = blocks.repeat_interleave(rings.num_layers, 0, output_size=len(rings.mixers))
    rings.src_slots[:, :count] = rings.dst_slots[:, :count] = blocks
    blocks = blocks.long()
    counters = [layer.kv_cache[-1] for layer in rings.mixers]  # [num_blocks, 2] each
    rings.plan_ring_start[:count], rings.plan_flush_count[:count] = counters[0][blocks[0]].T
    rings.active_request_indices[:count] = torch.arange(count, device=rows.device)
    rings.materialize(count)
    for own, own_blocks in zip(counters, blocks, strict=True):
        own.index_fill_(0, own_blocks, 0)
