"""Moving recurrent states: in and out of a prefill, and from one cache block to the next."""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.mamba_utils import _copy_mamba_state_block
from vllm.v1.worker.replayssm_utils import mamba_state_copy_boundary

_BLOCK = 8192


def gather_states(
    cache: torch.Tensor,  # [num_blocks, ...], with gaps between its blocks
    blocks: torch.Tensor,  # [num_reqs]
    has_state: torch.Tensor,  # [num_reqs]; the others get zeros
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    states = cache.new_empty(len(blocks), *cache.shape[1:])
    size = states.stride(0)
    gather_kernel[triton.cdiv(size, _BLOCK), len(blocks)](
        states, cache, cache.stride(0), blocks.contiguous(), has_state.contiguous(), size, _BLOCK
    )
    return states.to(dtype or cache.dtype)


def scatter_states(cache: torch.Tensor, states: torch.Tensor, blocks: torch.Tensor) -> None:
    size = states.shape[1:].numel()
    scatter_kernel[triton.cdiv(size, _BLOCK), len(blocks)](
        states.contiguous(), cache, cache.stride(0), blocks.contiguous(), size, _BLOCK
    )


@triton.jit(do_not_specialize=["blocks_ptr", "has_state_ptr"])
def gather_kernel(
    states_ptr: tl.tensor,  # [num_reqs, size], written
    cache_ptr: tl.tensor,
    cache_stride: tl.tensor,
    blocks_ptr: tl.tensor,
    has_state_ptr: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(1).to(tl.int64)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    state = tl.zeros((BLOCK,), states_ptr.dtype.element_ty)
    if tl.load(has_state_ptr + request):
        block = tl.load(blocks_ptr + request).to(tl.int64)
        state = tl.load(cache_ptr + block * cache_stride + offsets, offsets < size)
    tl.store(states_ptr + request * size + offsets, state, offsets < size)


@triton.jit(do_not_specialize=["blocks_ptr"])
def scatter_kernel(
    states_ptr: tl.tensor,  # [num_reqs, size]
    cache_ptr: tl.tensor,  # written
    cache_stride: tl.tensor,
    blocks_ptr: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    request = tl.program_id(1).to(tl.int64)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    state = tl.load(states_ptr + request * size + offsets, offsets < size)
    block = tl.load(blocks_ptr + request).to(tl.int64)
    if block != 0:  # A pad row has the null block, which attention layers read too.
        tl.store(cache_ptr + block * cache_stride + offsets, state, offsets < size)


@triton.jit(do_not_specialize=["num_reqs"])
def plan_moves_kernel(
    idx_mapping_ptr: tl.tensor,  # [num_reqs], -1 for a pad row
    # All but `query_start_loc_ptr` are [max_num_reqs]. A column is one of the block table.
    column_ptr: tl.tensor,  # where the state is, and afterwards where this step needs it
    num_computed_ptr: tl.tensor,
    query_start_loc_ptr: tl.tensor,
    num_accepted_ptr: tl.tensor,
    old_column_ptr: tl.tensor,  # written: -1 for a new request
    old_offset_ptr: tl.tensor,  # written: the accepted drafts
    num_reqs: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    MAMBA_BLOCK_SIZE: tl.constexpr,
) -> None:
    first = tl.program_id(0) * BLOCK_SIZE
    for row in range(first, tl.minimum(first + BLOCK_SIZE, num_reqs)):
        req_idx = tl.load(idx_mapping_ptr + row)
        if req_idx >= 0:
            query_len = tl.load(query_start_loc_ptr + row + 1) - tl.load(query_start_loc_ptr + row)
            column = tl.cdiv(tl.load(num_computed_ptr + req_idx) + query_len, MAMBA_BLOCK_SIZE) - 1
            old_column, accepted = (
                tl.load(column_ptr + req_idx),
                tl.load(num_accepted_ptr + req_idx),
            )
            tl.store(column_ptr + req_idx, column)
            tl.store(old_column_ptr + req_idx, old_column)
            tl.store(old_offset_ptr + req_idx, tl.maximum(accepted - 1, 0))
            # A move takes the accepted token's state to the head of the new block.
            if (old_column >= 0) & (old_column != column):
                tl.store(num_accepted_ptr + req_idx, 1)


@triton.jit
def _save_at_edge_kernel(
    idx_mapping_ptr: tl.tensor,  # [num_reqs], -1 for a pad row
    num_accepted_ptr: tl.tensor,  # [max_num_reqs], as are the next three
    new_num_accepted_ptr: tl.tensor,
    column_ptr: tl.tensor,
    num_computed_ptr: tl.tensor,  # this step's accepted tokens included
    # vLLM's description of the block tables, and of each state of each layer.
    tables: tl.tensor,
    table_stride: tl.tensor,
    addresses: tl.tensor,
    block_strides: tl.tensor,
    element_sizes: tl.tensor,
    inner_sizes: tl.tensor,
    conv_widths: tl.tensor,
    groups: tl.tensor,
    row_counts: tl.tensor,
    row_strides: tl.tensor,
    TOKENS_PER_BLOCK: tl.constexpr,
    COPY_SIZE: tl.constexpr,
    DIM_FIRST: tl.constexpr,
) -> None:
    req_idx, state = tl.load(idx_mapping_ptr + tl.program_id(0)), tl.program_id(1)
    if req_idx < 0:
        return
    end = tl.load(num_computed_ptr + req_idx)
    after_first = end - tl.load(num_accepted_ptr + req_idx) + 1
    at_edge, offset, full_column = mamba_state_copy_boundary(after_first, end, TOKENS_PER_BLOCK)
    column = tl.load(column_ptr + req_idx)
    in_place = column == full_column
    if at_edge & in_place & (state == 0):
        tl.store(new_num_accepted_ptr + req_idx, 1)
    if at_edge & ((column != full_column) | (offset != 0)):
        _copy_mamba_state_block(
            state,
            req_idx,
            column,
            full_column,
            offset,
            tables,
            table_stride,
            addresses,
            block_strides,
            element_sizes,
            inner_sizes,
            conv_widths,
            groups,
            row_counts,
            row_strides,
            tl.program_id(2),
            COPY_SIZE,
            DIM_FIRST,
            1,
        )


def save_at_edge(
    num_accepted: torch.Tensor,
    columns: torch.Tensor,
    _num_scheduled: None,
    num_computed: torch.Tensor,
    _num_drafts: None,
    tables: torch.Tensor,
    table_stride: int,
    addresses: torch.Tensor,  # [num_states], as are the next seven
    block_strides: torch.Tensor,
    element_sizes: torch.Tensor,
    inner_sizes: torch.Tensor,
    conv_widths: torch.Tensor,
    groups: torch.Tensor,
    row_counts: torch.Tensor,
    row_strides: torch.Tensor,
    new_num_accepted: torch.Tensor,
    idx_mapping: torch.Tensor,
    num_reqs: int,
    *,
    block_size: int,
    COPY_BLOCK_SIZE: int,
    CONV_STATE_DIM_FIRST: bool,
    **_fixed: object,  # the kernel's other constants, which have one value on the NPU
) -> None:
    """Where the accepted tokens filled a block, leave it the state after its last token."""
    _save_at_edge_kernel[num_reqs, len(row_strides)](
        idx_mapping,
        num_accepted,
        new_num_accepted,
        columns,
        num_computed,
        tables,
        table_stride,
        addresses,
        block_strides,
        element_sizes,
        inner_sizes,
        conv_widths,
        groups,
        row_counts,
        row_strides,
        block_size,
        COPY_BLOCK_SIZE,
        CONV_STATE_DIM_FIRST,
    )
