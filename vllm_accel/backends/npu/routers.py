"""vLLM's three common routers on `npu_moe_gating_top_k`. Importing this registers them."""

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe.router.base_router import BaseRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_bias_router import FusedTopKBiasRouter
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import GroupedTopKRouter

NORM_TYPES = {"softmax": 0, "sigmoid": 1}
# `group_select_mode`: a group scores by its best expert, or by the sum of its best two.
_BEST, _BEST_TWO = 0, 1


class NpuRouter(BaseRouter):
    renormalize: bool
    scoring_func: str

    @property
    def masks_padding(self) -> bool:
        return False

    def _compute_routing(
        self,
        hidden_states: Tensor,
        router_logits: Tensor,
        indices_type: torch.dtype | None,
        *,
        input_ids: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        # Each of vLLM's routers has only the attributes that it uses.
        bias = getattr(self, "e_score_correction_bias", None)
        scale = getattr(self, "routed_scaling_factor", 1.0)
        groups, kept_groups = getattr(self, "num_expert_group", 1), getattr(self, "topk_group", 1)
        # A pad token may hold anything, and the operator's page is silent on where NaN goes.
        logits = router_logits.nan_to_num()
        if self.global_num_experts <= groups or self.global_num_experts % groups:
            groups = kept_groups = 1  # as vLLM does
        if bias is not None:
            # The two must have one type, and 16 bits would round a float32 bias to other choices.
            logits, bias = logits.float(), bias.float()
        # The operator always renormalises sigmoid scores, and never softmax scores.
        sigmoid = self.scoring_func == "sigmoid"
        complete = sigmoid == self.renormalize
        weights, experts, _ = torch_npu.npu_moe_gating_top_k(
            logits,
            self.top_k,
            bias=bias,
            k_group=kept_groups,
            group_count=groups,
            group_select_mode=_BEST if bias is None else _BEST_TWO,
            norm_type=NORM_TYPES[self.scoring_func],
            routed_scaling_factor=scale if complete else 1.0,
        )
        if complete:
            return weights, experts
        if sigmoid:
            weights = logits.gather(1, experts.long()).sigmoid()
        else:
            weights = weights / weights.sum(1, keepdim=True)
        return weights if scale == 1.0 else weights * scale, experts


@FusedTopKRouter.register_oot
class NpuTopKRouter(NpuRouter, FusedTopKRouter):
    pass


@FusedTopKBiasRouter.register_oot
class NpuTopKBiasRouter(NpuRouter, FusedTopKBiasRouter):
    pass


@GroupedTopKRouter.register_oot
class NpuGroupedTopKRouter(NpuRouter, GroupedTopKRouter):
    pass
