"""The lean drafter's kernels. A pad row has index -1."""

import numpy as np
import torch

from vllm_accel.backends.base import current_backend
from vllm_accel.drafters.lean import kernels
from vllm_accel.drafters.lean.advance import advance
from vllm_accel.drafters.lean.request_vocab import RequestVocab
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
_WIDTH, _FREQUENT, _VOCAB = 576, 2 * kernels.BLOCK, 5000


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
    vocab, rare = RequestVocab(3, _VOCAB, device), np.arange(_FREQUENT, _VOCAB)
    vocab.set_rare_tokens(rare, rare)
    vocab.add_request(2, [7, 4500])
    requests = ints([0, 2, 2], device, torch.int64)
    recent = ints([4700, 9, 4500, 4800], device), ints([0, 2, 4], device)
    vocab.add_recent(requests[:2], *recent, ints([1, 3], device, torch.int64), recent=2)
    expect_equal(vocab.table[:, :3], [[1, 4700, 0], [0, 0, 0], [2, 4500, 4800]])

    weight, best = normal(_VOCAB, _WIDTH), [3000, 4800, 5]
    approximate = (weight[best].float() @ weight[:_FREQUENT].float().T).bfloat16()
    tokens = torch.arange(_VOCAB, dtype=torch.int32).to(device)
    candidates = kernels.top_candidates(
        approx_logits=approximate.to(device),
        frequent_vocab=tokens[:_FREQUENT].view(2, -1),
        tokens=tokens,
        weight=weight.to(device),
        hidden=weight[best].to(device),
        idx_mapping=requests,
        request_vocab=vocab.table,
    )
    expect_equal(kernels.argmax_candidates(candidates), best)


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
