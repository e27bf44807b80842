"""Every way of choosing experts, against vLLM's plain torch version."""

import inspect

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

EXPERTS, CHOICES = 24, 3
# The number of groups, how many of them are kept, and the routed scale.
GROUPINGS = [None, (1, 1, 2.5), (4, 2, 1.0), (4, 1, 2.5)]


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalize", [True, False], ids=["renormalised", "raw"])
@pytest.mark.parametrize("biased", [True, False], ids=["biased", "unbiased"])
@pytest.mark.parametrize("grouping", GROUPINGS, ids=str)
def test_router(scoring, renormalize, biased, grouping):
    torch.manual_seed(0)
    groups, kept, scale = grouping or (1, 1, 1.0)
    logits = (torch.rand(32, EXPERTS).argsort(1) / 8 - 1).bfloat16()  # no ties
    # Around 7, as in DeepSeek's checkpoints, 16 bits would lose the differences.
    bias = 7 + torch.rand(EXPERTS) / 16 if biased else None
    shared = {"num_expert_group": groups, "topk_group": kept, "scoring_func": scoring}
    shared |= {"renormalize": renormalize, "routed_scaling_factor": scale}
    router = create_fused_moe_router(
        CHOICES,
        EXPERTS,
        use_grouped_topk=grouping is not None,
        e_score_correction_bias=bias.npu() if biased else None,
        **shared,
    )

    def by_expert(weights, experts):
        return torch.zeros(logits.shape).scatter(1, experts.cpu().long(), weights.cpu().float())

    plain = inspect.unwrap(grouped_topk)
    expected = plain(logits, logits.float(), CHOICES, e_score_correction_bias=bias, **shared)
    actual = router.select_experts(logits.npu(), logits.npu())
    torch.testing.assert_close(by_expert(*actual), by_expert(*expected), rtol=0.015, atol=0)
