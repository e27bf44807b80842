"""The drafter's work in a step with a prompt, in two passes.

Only each request's last token gives a draft, and the others need just their keys and values. So
the first pass stops at the cache write, and the second runs the last tokens through the model.
"""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import (
    TargetDependentARSpeculator,
)

# Both passes are launched from the host. Below this many multiply-adds in one hidden-by-hidden
# product over the step's tokens (512 tokens of an 8B model), the device would wait for that.
MIN_WORK = 512 * 4096**2


class TwoPasses(dict[str, Any]):
    """The first pass's attention metadata, with the batch that the second pass is made from."""

    def __init__(self, attn_metadata: dict[str, Any], batch: InputBatch) -> None:
        super().__init__(attn_metadata)
        self.batch = batch


def takes_two_passes(speculator: TargetDependentARSpeculator, batch: InputBatch) -> bool:
    skipped_tokens = batch.num_tokens - batch.num_reqs
    return (
        batch.has_prefill
        and skipped_tokens * speculator.hidden_size**2 >= MIN_WORK
        # A connector saves a layer when its attention ends.
        and speculator.vllm_config.kv_transfer_config is None
        and stoppable_layer(speculator) is not None
    )


def stoppable_layer(speculator: TargetDependentARSpeculator) -> Attention | None:
    """The drafter's one layer with a cache, if it writes that before it attends."""
    if speculator.dp_size > 1 or speculator.dcp_size > 1 or speculator.pcp_manager is not None:
        return None  # A peer may be waiting in a later collective.
    layers = speculator.vllm_config.compilation_config.static_forward_context
    match [layers[name] for name in speculator.draft_attn_layer_names]:
        case [Attention() as layer] if not layer.attn_backend.forward_includes_kv_cache_update:
            return layer
    return None


def keep_last_tokens(
    speculator: TargetDependentARSpeculator, batch: InputBatch
) -> tuple[dict[str, Any] | None, dict[str, torch.Tensor]]:
    """Shrink the drafter's batch to each request's last token. Returns its metadata and slots."""
    inputs, num_reqs = speculator.input_buffers, batch.num_reqs
    last = speculator.last_token_indices[:num_reqs]
    for tensor in (inputs.input_ids, inputs.positions, speculator.hidden_states):
        tensor[:num_reqs] = tensor[last]
    inputs.seq_lens[:num_reqs] = inputs.positions[:num_reqs] + 1
    rows = torch.arange(num_reqs + 1, device=last.device)
    inputs.query_start_loc[: num_reqs + 1] = rows
    last.copy_(rows[:-1])
    # The first pass wrote these tokens' keys and values, from an image's embedding if need be.
    slot_mappings = speculator.block_tables.slot_mappings[:, :num_reqs].fill_(PAD_SLOT_ID)
    desc = BatchExecutionDescriptor(CUDAGraphMode.NONE, num_reqs, num_reqs)
    attn_metadata = speculator._build_uniform_attn_metadata(
        desc, num_reqs, 1, batch.seq_lens_cpu_upper_bound, step=0
    )
    return attn_metadata, build_slot_mappings_by_layer(slot_mappings, speculator.kv_cache_config)
