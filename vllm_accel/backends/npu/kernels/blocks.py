"""The inputs of a block drafter's pass. Every mask is a range that starts at 0."""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

_PAD_SLOT, _CONTEXT_BLOCK = tl.constexpr(PAD_SLOT_ID), tl.constexpr(128)


@triton.jit
def _slots(table_ptr, table_width, positions, block_size, block_stride):
    """Nothing is written to the null block."""
    blocks = tl.load(table_ptr + tl.minimum(positions // block_size, table_width - 1))
    slots = blocks.to(tl.int64) * block_stride + positions % block_size
    return tl.where(blocks == 0, _PAD_SLOT, slots)


@triton.jit(do_not_specialize=["num_reqs", "query_len", "depth"])
def _block_inputs_kernel(
    input_ids_ptr,  # [max_num_tokens], as are the next five
    positions_ptr,
    is_padding_ptr,
    slots_ptr,
    context_positions_ptr,
    context_slots_ptr,
    query_start_loc_ptr,  # [max_num_reqs + 1]
    seq_lens_ptr,  # [max_num_reqs]
    sample_indices_ptr,  # [max_num_reqs * depth], as are the next two
    sample_pos_ptr,
    sample_idx_mapping_ptr,
    target_positions_ptr,
    target_query_start_loc_ptr,
    idx_mapping_ptr,  # [num_reqs], as are the next two
    num_sampled_ptr,
    num_rejected_ptr,
    last_sampled_ptr,  # [max_num_reqs], as is the next
    next_prefill_tokens_ptr,
    table_ptr,  # [num_reqs, table_width]
    table_width,
    block_size,
    block_stride,
    mask_token,
    max_num_tokens,
    max_model_len,
    num_reqs,
    query_len,
    depth,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    real = row < num_reqs
    source = tl.minimum(row, num_reqs - 1)  # a row past the batch reads the last, and ignores it
    table_ptr += source * table_width
    req_idx = tl.load(idx_mapping_ptr + source)
    start = tl.load(target_query_start_loc_ptr + source)
    count = tl.load(target_query_start_loc_ptr + source + 1) - start
    kept = count - tl.load(num_rejected_ptr + source).to(tl.int32)
    first = tl.load(target_positions_ptr + start).to(tl.int32)

    for done in range(0, tl.where(real, count, 0), _CONTEXT_BLOCK):
        at = done + tl.arange(0, _CONTEXT_BLOCK)
        written = _slots(table_ptr, table_width, first + at, block_size, block_stride)
        written = tl.where(at < kept, written, _PAD_SLOT)
        verified = tl.where(at < kept, first + at, 0).to(tl.int64)
        tl.store(context_positions_ptr + start + at, verified, mask=at < count)
        tl.store(context_slots_ptr + start + at, written, mask=at < count)

    readable = tl.maximum(req_idx, 0)
    anchor = tl.where(
        tl.load(num_sampled_ptr + source) > 0,
        tl.load(last_sampled_ptr + readable).to(tl.int32),
        tl.load(next_prefill_tokens_ptr + readable).to(tl.int32),
    )
    offsets, base = tl.arange(0, BLOCK), row * query_len
    inside = offsets < tl.minimum(query_len, tl.maximum(max_num_tokens - base, 0))
    positions = first + kept + offsets
    slots = _slots(table_ptr, table_width, positions, block_size, block_stride)
    # Past the limit, the table's last block would give the slot of an earlier position.
    slots = tl.where(positions < max_model_len, slots, _PAD_SLOT)
    tokens = tl.where(real, tl.where(offsets == 0, anchor, mask_token), 0)
    clamped = tl.where(real, tl.minimum(positions, max_model_len - 1), 0).to(tl.int64)
    tl.store(input_ids_ptr + base + offsets, tokens, mask=inside)
    tl.store(positions_ptr + base + offsets, clamped, mask=inside)
    padding = (offsets * 0 + tl.where(real, 0, 1)).to(tl.int8)
    tl.store(is_padding_ptr + base + offsets, padding, mask=inside)
    tl.store(slots_ptr + base + offsets, tl.where(real, slots, _PAD_SLOT), mask=inside)
    tl.store(query_start_loc_ptr + row + 1, (source + 1) * query_len)
    seq_len = tl.minimum(first + kept + query_len, max_model_len)
    tl.store(seq_lens_ptr + row, tl.where(real, seq_len, 0))

    # The block's last `depth` rows give the drafts, for the positions after the anchor.
    drafts, drafted = row * depth + offsets, offsets < depth
    indices = tl.where(real, base + query_len - depth + offsets, 0).to(tl.int64)
    owners = offsets.to(tl.int64) * 0 + tl.where(real, req_idx, -1)
    tl.store(sample_indices_ptr + drafts, indices, mask=drafted)
    tl.store(sample_pos_ptr + drafts, tl.where(real, positions + 1, 0).to(tl.int64), mask=drafted)
    tl.store(sample_idx_mapping_ptr + drafts, owners, mask=drafted)


def prepare_dflash_inputs(
    input_buffers: InputBuffers,
    query_slot_mapping: torch.Tensor,
    context_positions: torch.Tensor,
    context_slot_mapping: torch.Tensor,
    sample_indices: torch.Tensor,
    sample_pos: torch.Tensor,
    sample_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seeds: torch.Tensor,
    input_batch: InputBatch,
    num_sampled: torch.Tensor,
    num_rejected: torch.Tensor,
    last_sampled: torch.Tensor,
    next_prefill_tokens: torch.Tensor,
    input_temperature: torch.Tensor,
    input_seeds: torch.Tensor,
    block_table: torch.Tensor,
    block_size: int,
    block_stride: int,
    cp_rank: int,  # the NPU refuses context parallelism
    cp_size: int,
    cp_interleave: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs_override: int | None = None,
) -> None:
    if temperature is not input_temperature:
        temperature.copy_(input_temperature)
        seeds.copy_(input_seeds)
    _block_inputs_kernel[(max_num_reqs,)](
        input_ids_ptr=input_buffers.input_ids,
        positions_ptr=input_buffers.positions,
        is_padding_ptr=input_buffers.is_padding.view(torch.int8),
        slots_ptr=query_slot_mapping,
        context_positions_ptr=context_positions,
        context_slots_ptr=context_slot_mapping,
        query_start_loc_ptr=input_buffers.query_start_loc,
        seq_lens_ptr=input_buffers.seq_lens,
        sample_indices_ptr=sample_indices,
        sample_pos_ptr=sample_pos,
        sample_idx_mapping_ptr=sample_idx_mapping,
        target_positions_ptr=input_batch.positions,
        target_query_start_loc_ptr=input_batch.query_start_loc,
        idx_mapping_ptr=input_batch.idx_mapping,
        num_sampled_ptr=num_sampled,
        num_rejected_ptr=num_rejected,
        last_sampled_ptr=last_sampled,
        next_prefill_tokens_ptr=next_prefill_tokens,
        table_ptr=block_table,
        table_width=block_table.stride(0),
        block_size=block_size,
        block_stride=block_stride,
        mask_token=parallel_drafting_token_id,
        max_num_tokens=max_num_tokens,
        max_model_len=max_model_len,
        num_reqs=num_reqs_override or input_batch.num_reqs,
        query_len=num_query_per_req,
        depth=num_speculative_steps,
        BLOCK=max(32, triton.next_power_of_2(num_query_per_req)),
    )
