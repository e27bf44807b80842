"""Choosing experts, and leaving out the rows of other ranks' experts."""

from itertools import product

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

from vllm_accel.backends.npu.expert_rows import ExpertRows
from vllm_accel.selftest.compare import (
    case,
    expect_close,
    expect_rows_close,
    ints,
    normal,
    stand_in,
)
from vllm_accel.selftest.registry import check

_CHOICES, _TOKENS = 8, 16
# Experts, groups and kept groups, as in DeepSeek-V3, DeepSeek-V2 and GLM-4.5. CANN has a kernel
# for each of the three.
_GROUPINGS = ((256, 8, 4), (160, 8, 3), (160, 1, 1))


def _weights(scores: Tensor, bias: Tensor | None, groups: int, kept: int) -> Tensor:
    """[tokens, experts]: the scores of the chosen experts, and zero for the rest."""
    ranks = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    of_groups = ranks.topk(1 if bias is None else 2).values.sum(2)
    dropped = of_groups < of_groups.topk(kept).values[:, -1:]
    ranks = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    return scores * (ranks >= ranks.topk(_CHOICES).values[:, -1:])


@check("mixture-of-experts models such as DeepSeek, GLM and MiniMax")
def grouped_routers(device: torch.device) -> None:
    for (experts, groups, kept), scoring in product(_GROUPINGS, ("sigmoid", "softmax")):
        logits = torch.rand(_TOKENS, experts).argsort(1) / 64 - 2  # no ties
        bias = torch.rand(experts) / 8 if scoring == "sigmoid" else None
        router = create_fused_moe_router(
            _CHOICES,
            experts,
            use_grouped_topk=True,
            num_expert_group=groups,
            topk_group=kept,
            scoring_func=scoring,
            routed_scaling_factor=2.5,
            e_score_correction_bias=None if bias is None else bias.to(device),
        )
        scores = logits.softmax(1) if bias is None else logits.sigmoid()
        expected = _weights(scores, bias, groups, kept)
        with case(f"{experts} experts in {groups} groups, {scoring} scores"):
            weights, chosen = router.select_experts(logits.to(device), logits.to(device))
            actual = torch.zeros_like(expected).scatter(1, chosen.cpu().long(), weights.cpu())
            expect_close(actual, 2.5 * expected / expected.sum(1, True), atol=1e-3)


@check("expert parallelism", "leave out --enable-expert-parallel")
def other_ranks_experts(device: torch.device) -> None:
    """This rank has experts 2 and 3 of 6. The rows that it leaves unwritten must not be read."""
    local = ints([-1, -1, 0, 1, -1, -1], device)
    layer = stand_in(global_num_experts=6, local_range=[2, 4], expert_map=local)
    x, weight = normal(3, 128), normal(2, 128, 128) / 8
    for chosen in ([[2, 0], [5, 1], [3, 2]], [[0, 1], [5, 3], [4, 0]]):
        with case(f"choices {chosen}"):
            batch = ExpertRows(layer, x.to(device), ints(chosen, device), quantise=False)
            rows = batch.matmul(batch.rows, weight.to(device))
            rows[int(batch.counts.sum()) :] = torch.nan
            actual = batch.combine(rows, torch.ones(3, 2, device=device))
            shares = (torch.tensor(chosen)[..., None] == torch.tensor([2, 3])).sum(1).float()
            expected = torch.einsum("te,ti,eio->to", shares, x.float(), weight.float())
            expect_rows_close(actual.flatten(), expected.flatten())
