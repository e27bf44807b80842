"""Sorts a batch by expert, multiplies each expert's rows, and sums them by token again.

How many tokens each expert has stays on the device, so a graph can hold the whole layer.
"""

from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

# `expert_tokens_num_type` and `group_list_type`. Older CANN refuses to make running sums.
COUNTS = 1
_UNQUANTISED, _DYNAMIC_INT8 = -1, 1  # `quant_mode`


class ExpertRows:
    """A batch's rows, one for each token and choice, sorted by expert.

    Under expert parallelism the rows of other ranks' experts are left out. Their places are -1,
    and as many rows at the end hold nothing.
    """

    def __init__(self, layer: Any, x: Tensor, experts: Tensor, quantise: bool) -> None:
        self._layer, self._experts = layer, experts  # [tokens, k]
        # [tokens * k, hidden]; the row of each choice; how many rows each local expert has; and,
        # if `quantise` makes the rows int8, the scale of each.
        self.rows, self._places, self.counts, self.scales = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            experts,
            active_num=experts.numel(),
            expert_num=layer.global_num_experts,
            active_expert_range=layer.local_range,
            expert_tokens_num_flag=True,
            expert_tokens_num_type=COUNTS,
            quant_mode=_DYNAMIC_INT8 if quantise else _UNQUANTISED,
        )

    def matmul(
        self,
        rows: Tensor,
        weight: Tensor,
        bias: list[Tensor] | None = None,  # this and the rest are for int8 rows
        scale: list[Tensor] | None = None,
        per_token_scale: list[Tensor] | None = None,
        output_dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Each row times its expert's `weight`, which is [local experts, inputs, outputs]."""
        products: list[Tensor] = torch_npu.npu_grouped_matmul(
            [rows],
            [weight],
            group_list=self.counts,
            group_list_type=COUNTS,
            group_type=0,
            split_item=2,
            bias=bias,
            scale=scale,
            per_token_scale=per_token_scale,
            output_dtype=output_dtype,
        )
        return products[0]

    def by_row(self, values: Tensor) -> Tensor:
        """For each row, its expert's entry in `values`."""
        experts, local = self._experts.flatten(), self._layer.expert_map
        spread = values.new_ones(len(experts))
        # Place -1 is the last row, which holds nothing if any choice has that place.
        spread[self._places] = values[experts if local is None else local[experts]]
        return spread

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """[tokens, hidden]: the sum of each token's rows, by its `weights`."""
        places, weights = self._places, weights.to(rows.dtype)
        if self._layer.expert_map is not None:
            # The kernel would read before the first row at place -1. It reads no row of weight 0.
            places, weights = places.abs(), weights.masked_fill(places.view_as(weights) < 0, 0)
        # vllm-ascend found npu_moe_finalize_routing inaccurate on chips.
        combined: Tensor = torch_npu.npu_moe_token_unpermute(rows, places, weights)
        return combined


class GroupedMethod(FusedMoEMethodBase):
    """One rank's arithmetic. vLLM's runner keeps the shared expert and every collective."""

    sorts_into_int8 = False

    @property
    def is_monolithic(self) -> bool:
        return False

    def run_experts(self, layer: Any, batch: ExpertRows) -> Tensor:
        """[tokens * k, hidden]. vLLM calls the gate and up weights w13, and the down weight w2."""
        raise NotImplementedError

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        batch = ExpertRows(layer, x, topk_ids, self.sorts_into_int8)
        return batch.combine(self.run_experts(layer, batch), topk_weights)
