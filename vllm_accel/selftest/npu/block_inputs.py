"""The inputs of a block drafter's pass."""

import torch
from vllm.v1.worker.gpu.input_batch import InputBuffers

from vllm_accel.backends.npu.kernels.blocks import prepare_dflash_inputs
from vllm_accel.selftest.compare import expect_equal, ints, stand_in
from vllm_accel.selftest.registry import check

_MASK_TOKEN = 99


@check("DFlash and DSpark drafters", "use an EAGLE or MTP drafter")
def after_a_rejection(device: torch.device) -> None:
    """Request 1 verified positions 125 to 127 and lost the last. A pad row follows it."""
    long, inputs = torch.int64, InputBuffers(2, 8, device)
    slots, context_positions, context_slots, indices, sample_pos, owners = (
        torch.zeros(8, dtype=long, device=device) for _ in range(6)
    )
    batch = stand_in(
        num_reqs=1,
        positions=ints([125, 126, 127], device, long),
        query_start_loc=ints([0, 3], device),
        idx_mapping=ints([1], device, long),
    )
    temperature, seeds = torch.zeros(2, device=device), ints([0, 0], device, long)
    prepare_dflash_inputs(
        inputs,
        slots,
        context_positions,
        context_slots,
        indices,
        sample_pos,
        owners,
        temperature,
        seeds,
        batch,
        num_sampled=ints([2], device),
        num_rejected=ints([1], device),
        last_sampled=ints([0, 42], device, long),
        next_prefill_tokens=ints([0, 0], device),
        input_temperature=temperature,
        input_seeds=seeds,
        block_table=ints([[5, 3]], device),
        block_size=128,
        block_stride=128,
        cp_rank=0,
        cp_size=1,
        cp_interleave=1,
        parallel_drafting_token_id=_MASK_TOKEN,
        num_query_per_req=3,
        num_speculative_steps=2,
        max_num_reqs=2,
        max_num_tokens=8,
        max_model_len=256,
    )
    expect_equal(context_slots[:3], [5 * 128 + 125, 5 * 128 + 126, -1])
    expect_equal(inputs.input_ids[:6], [42, _MASK_TOKEN, _MASK_TOKEN, 0, 0, 0])
    expect_equal(inputs.positions[:3], [127, 128, 129])
    expect_equal(slots[:6], [5 * 128 + 127, 3 * 128, 3 * 128 + 1, -1, -1, -1])
    expect_equal(inputs.seq_lens, [130, 0])
    expect_equal(indices[:2], [1, 2])
    expect_equal(owners[:4], [1, 1, -1, -1])
