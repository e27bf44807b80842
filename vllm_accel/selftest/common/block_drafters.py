"""The kernels that pick the drafts of DFlash and DSpark."""

import torch

from vllm_accel.drafters.lean.block_kernels import Term, advance_markov, block_candidates
from vllm_accel.selftest.compare import case, expect_equal, normal
from vllm_accel.selftest.registry import check

_VOCAB, _WIDTH, _RANK = 3000, 576, 96


def _term(width: int, best: list[int], strength: int, device: torch.device) -> Term:
    """Each row's input points at the weight of the token that this term prefers."""
    weight = normal(_VOCAB, width)
    inputs = strength * weight[best]
    approximate = (inputs.float() @ weight.float().T).bfloat16()
    return Term(approximate.to(device), weight.to(device), inputs.to(device))


@check("lean block drafters", 'set "lean_drafter": false in --speculative-config')
def best_tokens(device: torch.device) -> None:
    tokens = torch.arange(_VOCAB, dtype=torch.int32).to(device)
    base, table = _term(_WIDTH, [7, 2999], 1, device), normal(_VOCAB, _RANK)
    for markov, best in ((None, [7, 2999]), (_term(_RANK, [1600, 3], 16, device), [1600, 3])):
        drafts = torch.zeros(2, 2, dtype=torch.int64, device=device)
        embeds = torch.zeros(2, _RANK, dtype=table.dtype, device=device)
        with case(f"with a Markov term: {markov is not None}"):
            candidates = block_candidates(tokens.view(2, -1), tokens, base, markov)
            advance_markov(candidates, drafts, 1, table.to(device), embeds)
            expect_equal(drafts, [[0, token] for token in best])
            expect_equal(embeds, table[best])
