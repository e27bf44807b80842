"""The lean drafter's kernels get through Huawei's compiler at real sizes."""

from types import SimpleNamespace

import torch

from tests.ascend.test_lowering import assert_all_lower, recording


def test_the_lean_kernels_lower(device):
    from vllm_accel.drafters.lean.advance import advance
    from vllm_accel.drafters.lean.block_kernels import Term, block_candidates
    from vllm_accel.drafters.lean.greedy_head import BLOCK
    from vllm_accel.drafters.lean.kernels import argmax_candidates

    def zeros(*shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype, device=device)

    ints, longs = zeros(2), zeros(2, dtype=torch.int64)
    with recording() as launches:
        for width, blocks, dtype in (
            (576, 24, torch.bfloat16),  # SmolLM2
            (4096, 16, torch.float16),  # an EAGLE-3 head
            (8192, 122, torch.bfloat16),  # the widest model, and Qwen3.5's vocabulary
        ):
            hidden, rough = zeros(2, width, dtype=dtype), zeros(2, blocks * BLOCK, dtype=dtype)
            logits = Term(rough, hidden, hidden)
            candidates = block_candidates(zeros(blocks, BLOCK), ints, logits, None)
            argmax_candidates(candidates)
            speculator = SimpleNamespace(
                input_buffers=SimpleNamespace(input_ids=ints, positions=longs, seq_lens=ints),
                block_tables=SimpleNamespace(
                    block_tables=[SimpleNamespace(gpu=zeros(2, 4))],
                    slot_mappings=longs[None],
                    block_sizes=[128],
                ),
                idx_mapping=longs,
                draft_tokens=zeros(2, 7, dtype=torch.int64),
                hidden_states=hidden,
                max_model_len_gpu=zeros(),
            )
            advance(speculator, 0, 2, candidates, hidden)
    assert len({launch["name"] for launch in launches}) == 3
    assert_all_lower(launches)
