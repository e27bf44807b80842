"""The round's own kernels. Each runs one program for a row. A pad row has index -1."""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.drafters.tree.storage import DEPTH, FIELDS, NODES, PARENT, TOKEN, TreeStorage
from vllm_accel.round.buffers import (
    FIRST_TOKEN,
    NUM_DRAFTED,
    NUM_REJECTED,
    NUM_SAMPLED,
    RoundBuffers,
)


@triton.jit(do_not_specialize=["query_len"])
def _load_inputs_kernel(
    idx_mapping_ptr,  # [rows]
    num_drafts_ptr,  # [rows]
    num_computed_ptr,  # [max_num_reqs]
    last_sampled_ptr,  # [max_num_reqs]
    drafts_ptr,  # [max_num_reqs, k]
    drafts_stride,
    nodes_ptr,  # [max_num_reqs, FIELDS, NODES], or None for chains, as are the next three
    node_ancestors_ptr,  # [max_num_reqs, NODES]
    ancestors_ptr,  # [rows * query_len]
    cache_positions_ptr,  # [rows * query_len]
    input_ids_ptr,  # [rows * query_len], as are the next seven
    positions_ptr,
    is_padding_ptr,
    draft_sampled_ptr,
    expanded_idx_mapping_ptr,
    readable_expanded_idx_mapping_ptr,
    expanded_local_pos_ptr,
    parents_ptr,
    readable_idx_mapping_ptr,  # [rows]
    seq_lens_ptr,  # [rows]
    query_start_loc_ptr,  # [rows + 1]
    query_len,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row)
    real = req_idx >= 0
    req_idx = tl.maximum(req_idx, 0)
    offsets = tl.arange(0, BLOCK)
    in_query = offsets < query_len

    first = tl.load(last_sampled_ptr + req_idx).to(tl.int32)
    tokens = tl.zeros([BLOCK], tl.int32) + first
    start = tl.where(real, tl.load(num_computed_ptr + req_idx), 0)
    out = row * query_len + offsets
    depths, parents = offsets, offsets - 1
    if nodes_ptr is not None:
        nodes_ptr += req_idx * FIELDS * NODES + offsets
        tokens = tl.where(offsets > 0, tl.load(nodes_ptr + TOKEN * NODES), tokens)
        depths, parents = tl.load(nodes_ptr + DEPTH * NODES), tl.load(nodes_ptr + PARENT * NODES)
        ancestors = tl.load(node_ancestors_ptr + req_idx * NODES + offsets)
        tl.store(ancestors_ptr + out, ancestors | 1, mask=in_query)
        tl.store(cache_positions_ptr + out, (start + offsets).to(tl.int64), mask=in_query)
    elif BLOCK > 1:
        columns = tl.maximum(offsets - 1, 0)
        drafts = tl.load(drafts_ptr + req_idx * drafts_stride + columns, mask=in_query, other=0)
        scheduled = offsets <= tl.load(num_drafts_ptr + row).to(tl.int32)
        tokens = tl.where(offsets > 0, tl.where(scheduled, drafts.to(tl.int32), -1), tokens)
    tokens = tl.where(real, tokens, 0)

    tl.store(draft_sampled_ptr + out, tokens, mask=in_query)
    # -1 marks a missing draft. Verification rejects it; the embedding must never see it.
    tl.store(input_ids_ptr + out, tl.maximum(tokens, 0), mask=in_query)
    tl.store(positions_ptr + out, (start + depths).to(tl.int64), mask=in_query)
    padding = tl.zeros([BLOCK], tl.int32) + tl.where(real, 0, 1)
    tl.store(is_padding_ptr + out, padding.to(tl.int8), mask=in_query)
    zeros = tl.zeros([BLOCK], tl.int64)
    tl.store(expanded_idx_mapping_ptr + out, zeros + tl.where(real, req_idx, -1), mask=in_query)
    tl.store(readable_expanded_idx_mapping_ptr + out, zeros + req_idx, mask=in_query)
    tl.store(expanded_local_pos_ptr + out, depths, mask=in_query)
    tl.store(parents_ptr + out, parents, mask=in_query)
    tl.store(readable_idx_mapping_ptr + row, req_idx)
    tl.store(seq_lens_ptr + row, start + query_len)
    # Element 0 is always 0.
    tl.store(query_start_loc_ptr + row + 1, (row + 1) * query_len)


def load_inputs(
    batch: InputBatch, states: RequestState, buffers: RoundBuffers, trees: TreeStorage | None
) -> None:
    """Fill the target's inputs with each request's last token, and its tree or else its chain."""
    _load_inputs_kernel[(batch.num_reqs,)](
        batch.idx_mapping,
        buffers.num_scheduled_drafts,
        states.num_computed_tokens.gpu,
        states.last_sampled_tokens,
        states.draft_tokens,
        states.draft_tokens.stride(0),
        trees.nodes if trees else None,
        trees.ancestors if trees else None,
        trees.batch_ancestors if trees else None,
        trees.cache_positions if trees else None,
        batch.input_ids,
        batch.positions,
        batch.is_padding.view(torch.int8),
        buffers.draft_sampled,
        buffers.expanded_idx_mapping,
        buffers.readable_expanded_idx_mapping,
        buffers.expanded_local_pos,
        buffers.parents,
        buffers.readable_idx_mapping,
        batch.seq_lens,
        batch.query_start_loc,
        batch.num_tokens // batch.num_reqs,
        BLOCK=int(NODES) if trees else triton.next_power_of_2(states.num_speculative_steps + 1),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["query_len"])
def _pack_output_kernel(
    idx_mapping_ptr,  # [rows]
    draft_sampled_ptr,  # [rows * query_len]
    sampled_ptr,  # [rows, query_len]
    counts_ptr,  # [rows]
    num_sampled_ptr,  # [rows]
    num_rejected_ptr,  # [rows]
    num_wrong_ptr,  # [rows]
    packed_ptr,  # [rows, FIRST_TOKEN + k + 1]
    packed_stride,
    query_len,
    SAMPLED: tl.constexpr,
    REJECTED: tl.constexpr,
    DRAFTED: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    real = tl.load(idx_mapping_ptr + row) >= 0
    count = tl.load(counts_ptr + row)
    num_sampled = tl.where(real, count, 0)
    num_rejected = tl.where(real, query_len - count, 0)
    tl.store(num_sampled_ptr + row, num_sampled)
    tl.store(num_rejected_ptr + row, num_rejected)

    offsets = tl.arange(0, BLOCK)
    draft_sampled = tl.load(
        draft_sampled_ptr + row * query_len + offsets, mask=offsets < query_len, other=-1
    )
    tokens = tl.load(sampled_ptr + row * query_len + offsets, mask=offsets < num_sampled, other=0)
    packed_ptr += row * packed_stride
    tl.store(packed_ptr + SAMPLED, num_sampled)
    tl.store(packed_ptr + REJECTED, num_rejected)
    num_drafted = tl.sum(tl.where(draft_sampled >= 0, 1, 0), axis=0) - 1
    tl.store(packed_ptr + DRAFTED, num_drafted)
    tl.store(num_wrong_ptr + row, tl.where(real, num_drafted + 1 - count, 0))
    tl.store(packed_ptr + TOKENS + offsets, tokens.to(tl.int32), mask=offsets < query_len)


def pack_output(sampled: torch.Tensor, counts: torch.Tensor, buffers: RoundBuffers) -> None:
    """Pack the tokens and their counts for one copy to the host. Pad rows get counts of 0."""
    rows, query_len = sampled.shape
    _pack_output_kernel[(rows,)](
        buffers.idx_mapping,
        buffers.draft_sampled,
        sampled.contiguous(),
        counts,
        buffers.num_sampled,
        buffers.num_rejected,
        buffers.num_wrong,
        buffers.packed_output,
        buffers.packed_output.stride(0),
        query_len,
        SAMPLED=NUM_SAMPLED,
        REJECTED=NUM_REJECTED,
        DRAFTED=NUM_DRAFTED,
        TOKENS=FIRST_TOKEN,
        BLOCK=triton.next_power_of_2(buffers.packed_output.shape[1] - FIRST_TOKEN),
        num_warps=1,
    )


@triton.jit(do_not_specialize=["depth"])
def _store_drafts_kernel(
    idx_mapping_ptr,  # [rows]
    drafts_ptr,  # [rows, k]
    state_ptr,  # [max_num_reqs, k]
    k,
    depth,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    req_idx = tl.load(idx_mapping_ptr + row)
    if req_idx >= 0:
        offsets = tl.arange(0, BLOCK)
        drafts = tl.load(drafts_ptr + row * k + offsets, mask=offsets < depth, other=-1)
        tl.store(state_ptr + req_idx * k + offsets, drafts, mask=offsets < k)


def store_drafts(
    drafts: torch.Tensor, depth: int, idx_mapping: torch.Tensor, states: RequestState
) -> None:
    """Keep each real row's first `depth` drafts for its next round."""
    rows, k = drafts.shape
    _store_drafts_kernel[(rows,)](
        idx_mapping,
        drafts,
        states.draft_tokens,
        k,
        depth,
        BLOCK=triton.next_power_of_2(k),
        num_warps=1,
    )
