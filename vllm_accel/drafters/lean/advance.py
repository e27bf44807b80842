"""One kernel for all that lies between two greedy draft steps."""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from vllm_accel.drafters.buffers import StepBuffers
from vllm_accel.drafters.lean.kernels import best_candidate


@triton.jit(do_not_specialize=["step"])
def _advance_kernel(
    candidates_ptr,  # [rows, COUNT, 2]
    drafts_ptr,  # [rows, k]
    drafts_stride,
    step,
    output_ptr,  # [rows, WIDTH] this step's hidden states
    output_stride,
    hidden_ptr,  # [rows, WIDTH] the next step's
    input_ids_ptr,  # [rows], as are the next four
    positions_ptr,
    seq_lens_ptr,
    slot_mapping_ptr,
    idx_mapping_ptr,
    block_table_ptr,  # [max_num_reqs, blocks]
    block_table_stride,
    max_model_len_ptr,
    BLOCK_SIZE: tl.constexpr,
    PAD: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
):
    row, part = tl.program_id(0), tl.program_id(1)
    if part == 0:
        limit = tl.load(max_model_len_ptr)
        req_idx = tl.load(idx_mapping_ptr + row)
        position = tl.minimum(tl.load(positions_ptr + row) + 1, limit - 1)
        seq_len = tl.minimum(tl.load(seq_lens_ptr + row) + 1, limit)
        # A pad row's position is left over from any earlier batch.
        entry = tl.where(req_idx >= 0, req_idx * block_table_stride + position // BLOCK_SIZE, 0)
        slot = tl.load(block_table_ptr + entry).to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
        token = best_candidate(candidates_ptr + row * 2 * COUNT, COUNT, PADDED_COUNT)
        tl.debug_barrier()  # every thread has read what it now overwrites
        tl.store(drafts_ptr + row * drafts_stride + step, token)
        tl.store(input_ids_ptr + row, token)
        tl.store(positions_ptr + row, position)
        tl.store(seq_lens_ptr + row, seq_len)
        tl.store(slot_mapping_ptr + row, tl.where(req_idx >= 0, slot, PAD))
    else:
        columns = (part - 1) * CHUNK + tl.arange(0, CHUNK)
        hidden = tl.load(output_ptr + row * output_stride + columns, mask=columns < WIDTH)
        tl.store(hidden_ptr + row * WIDTH + columns, hidden, mask=columns < WIDTH)


def advance(
    drafter: StepBuffers,
    group: int,
    step: int,
    candidates: torch.Tensor,
    output: torch.Tensor,
) -> None:
    """Store each row's best candidate as draft `step`, and write the inputs of the step after.

    The drafter's layers keep their keys and values in cache group `group`.
    """
    buffers, tables = drafter.input_buffers, drafter.block_tables
    rows, count, width = len(candidates), candidates.shape[1] // 2, output.shape[1]
    block_table = tables.block_tables[group].gpu
    chunk = min(4096, triton.next_power_of_2(width))
    _advance_kernel[rows, 1 + triton.cdiv(width, chunk)](
        candidates,
        drafter.draft_tokens,
        drafter.draft_tokens.stride(0),
        step,
        output,
        output.stride(0),
        drafter.hidden_states,
        buffers.input_ids,
        buffers.positions,
        buffers.seq_lens,
        tables.slot_mappings[group],
        drafter.idx_mapping,
        block_table,
        block_table.stride(0),
        drafter.max_model_len_gpu,
        BLOCK_SIZE=tables.block_sizes[group],
        PAD=PAD_SLOT_ID,
        COUNT=count,
        PADDED_COUNT=triton.next_power_of_2(count),
        WIDTH=width,
        CHUNK=chunk,
    )
