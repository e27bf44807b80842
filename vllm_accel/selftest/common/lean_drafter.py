"""The lean drafter's kernels. A pad row has index -1."""

import torch

from vllm_accel.backends.base import current_backend
from vllm_accel.drafters.lean.advance import advance
from vllm_accel.drafters.lean.block_kernels import Term, block_candidates
from vllm_accel.drafters.lean.kernels import argmax_candidates
from vllm_accel.selftest.compare import (
    DTYPES,
    case,
    expect_equal,
    expect_rows_close,
    ints,
    normal,
    stand_in,
)
from vllm_accel.selftest.registry import Skipped, check

_LEAN, _AVOID = "the lean drafter", 'set "lean_drafter": false in --speculative-config'
_WIDTH, _VOCAB = 576, 4096


@check(_LEAN, _AVOID)
def matmul(device: torch.device) -> None:
    matmul = current_backend().low_precision_matmul()
    for dtype in DTYPES:
        if reason := matmul.unsupported_reason(576, dtype):
            raise Skipped(f"The lean drafter keeps 16 bits here: {reason}.")
        # Four bits hold these exactly, as every group has the same peak.
        weight = torch.randint(-8, 8, (208, 576)).to(dtype)
        weight[:, ::64] = -8
        weight *= 2.0 ** torch.randint(-6, 0, (208, 1))
        for sensitive, rows in ((False, 1), (False, 17), (True, 7)):
            copy, x = matmul(weight.to(device), sensitive), normal(rows, 576, dtype=dtype)
            with case(f"{dtype}, {copy.bits} bits, {rows} rows"):
                expect_rows_close(copy(x.to(device)), x.float() @ weight.float().T, 0.015)


@check(_LEAN, _AVOID)
def best_tokens(device: torch.device) -> None:
    """Each row's hidden state is the weight of the token that it should get."""
    weight, best = normal(_VOCAB, _WIDTH), [3000, 4095, 5]
    approximate = (weight[best].float() @ weight.float().T).bfloat16()
    logits = Term(approximate.to(device), weight.to(device), weight[best].to(device))
    tokens = torch.arange(_VOCAB, dtype=torch.int32).to(device)
    expect_equal(
        argmax_candidates(block_candidates(tokens.view(2, -1), tokens, logits, None)), best
    )


@check(_LEAN, _AVOID)
def next_step(device: torch.device) -> None:
    """The first row crosses into its next block, and the second is padding."""
    inputs = stand_in(
        input_ids=ints([0, 0], device),
        positions=ints([127, 3], device, torch.int64),
        seq_lens=ints([128, 4], device),
    )
    tables = stand_in(
        block_tables=[stand_in(gpu=ints([[1, 2], [5, 3]], device))],
        slot_mappings=ints([[0, 0]], device, torch.int64),
        block_sizes=[128],
    )
    drafter = stand_in(
        input_buffers=inputs,
        block_tables=tables,
        draft_tokens=ints([[0, 0], [0, 0]], device, torch.int64),
        hidden_states=torch.zeros(2, _WIDTH, dtype=torch.bfloat16, device=device),
        idx_mapping=ints([1, -1], device, torch.int64),
        max_model_len_gpu=ints([256], device),
    )
    candidates, output = torch.tensor([[1.0, 50, 2, 60, 0, 70]] * 2), normal(2, _WIDTH)
    advance(drafter, 0, 1, candidates.to(device), output.to(device))
    expect_equal(drafter.draft_tokens[0], [0, 60])
    expect_equal(torch.cat([x[:1].long() for x in vars(inputs).values()]), [60, 128, 129])
    expect_equal(tables.slot_mappings[0], [3 * 128, -1])
    expect_equal(drafter.hidden_states, output)
