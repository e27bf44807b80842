"""Mixture of experts on torch_npu's routing and grouped matmul. Importing this registers it.

Only one rank's arithmetic is here. vLLM's runner keeps the shared expert and every collective.
How many tokens each expert has stays on the device, so a graph can hold the whole layer.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch_npu
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.utils import replace_parameter

from vllm_accel.backends.npu.routers import NORM_TYPES
from vllm_accel.backends.npu.w8a8 import quantise
from vllm_accel.errors import AccelError

# `expert_tokens_num_type` and `group_list_type`. Older CANN refuses to make running sums.
_COUNTS = 1


class Routing:
    """A batch's rows, one for each token and choice, sorted by expert.

    Under expert parallelism the rows of other ranks' experts are left out. Their places are -1,
    and as many rows at the end hold nothing.
    """

    def __init__(self, layer: "NpuRoutedExperts", x: Tensor, experts: Tensor) -> None:
        self._layer, self._experts = layer, experts  # [tokens, k]
        # [tokens * k, hidden]; the row of each choice; how many rows each local expert has.
        self.rows, self._places, self._counts, _ = torch_npu.npu_moe_init_routing_v2(
            x.contiguous(),
            experts,
            active_num=experts.numel(),
            expert_num=layer.global_num_experts,
            active_expert_range=layer.local_range,
            expert_tokens_num_flag=True,
            expert_tokens_num_type=_COUNTS,
        )

    def matmul(self, rows: Tensor, weight: Tensor, **scaling: Any) -> Tensor:
        """Each row times its expert's `weight`, which is [local experts, outputs, inputs]."""
        products: list[Tensor] = torch_npu.npu_grouped_matmul(
            [rows],
            [weight.transpose(1, 2)],
            group_list=self._counts,
            group_list_type=_COUNTS,
            group_type=0,
            split_item=2,
            **scaling,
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


class _GroupedMethod(FusedMoEMethodBase):
    @property
    def is_monolithic(self) -> bool:
        return False

    def project(self, layer: Any, name: str, routing: Routing, rows: Tensor) -> Tensor:
        """`name` is vLLM's: w13 for gate and up, w2 for down."""
        return routing.matmul(rows, getattr(layer, f"{name}_weight"))

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        routing = Routing(layer, x, topk_ids)
        gated = torch_npu.npu_swiglu(self.project(layer, "w13", routing, routing.rows))
        return routing.combine(self.project(layer, "w2", routing, gated), topk_weights)


class NpuExpertsMethod(_GroupedMethod, UnquantizedFusedMoEMethod):
    """16-bit weights, which vLLM creates and loads."""


class NpuInt8ExpertsMethod(_GroupedMethod):
    """W8A8. vLLM's own method insists on one of its in-tree kernels."""

    def __init__(self, moe: FusedMoEConfig, strategy: str, static: bool) -> None:
        super().__init__(moe)
        self._strategy, self._static = strategy, static

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        def add(name: str, dtype: torch.dtype, *shape: int) -> None:
            parameter = nn.Parameter(torch.ones(num_experts, *shape, dtype=dtype), False)
            # `quant_method` tells vLLM's loader how to shard a scale.
            vars(parameter).update(attributes, quant_method=self._strategy)
            layer.register_parameter(name, parameter)

        inner = intermediate_size_per_partition
        for name, outputs, inputs, tensors in (
            ("w13", 2 * inner, hidden_size, (2,)),
            ("w2", hidden_size, inner, ()),
        ):
            scales = (outputs, 1) if self._strategy == "channel" else tensors
            add(f"{name}_weight", torch.int8, outputs, inputs)
            add(f"{name}_weight_scale", torch.float32, *scales)
            if self._static:
                add(f"{name}_input_scale", torch.float32)

    def process_weights_after_loading(self, layer: Any) -> None:
        # The operator ties the type of the scales to the type of its result.
        dtype = torch.bfloat16 if self.moe.in_dtype == torch.bfloat16 else torch.float32
        for name in ("w13_weight", "w2_weight"):
            experts, outputs, _ = getattr(layer, name).shape
            scales = getattr(layer, f"{name}_scale").view(experts, -1, 1).to(dtype)
            by_output = scales.repeat(1, 1, outputs // scales.shape[1]).view(experts, outputs)
            replace_parameter(layer, f"{name}_scale", by_output)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's modular kernels read that."""

    def project(self, layer: Any, name: str, routing: Routing, rows: Tensor) -> Tensor:
        given = routing.by_row(getattr(layer, f"{name}_input_scale")) if self._static else None
        codes, row_scales = quantise(rows, given)
        return routing.matmul(
            codes,
            getattr(layer, f"{name}_weight"),
            scale=[getattr(layer, f"{name}_weight_scale")],
            per_token_scale=[row_scales],
            output_dtype=rows.dtype,
        )


def _unsupported_needs(layer: RoutedExperts) -> Iterator[str]:
    if layer.activation.value != "silu":
        yield f"the activation {layer.activation.value}"
    if layer.swiglu_limit or layer.swiglu_beta or layer.swiglu_alpha not in (None, 1):
        yield "a clamped or shifted SwiGLU"
    if layer.moe_config.has_bias:
        yield "a bias"
    if layer.apply_router_weight_on_input:
        yield "routing weights on its inputs"
    if layer.scoring_func not in NORM_TYPES:
        yield f"{layer.scoring_func} scores"
    if layer.custom_routing_function is not None or layer.hash_indices_table is not None:
        yield "a router of its own"


# compressed-tensors matches a layer by its class's name, so that has to keep "RoutedExperts".
@RoutedExperts.register_oot
class NpuRoutedExperts(RoutedExperts):
    def update_expert_map_info(self) -> None:
        super().update_expert_map_info()
        every = self._expert_map is None
        places = range(self.global_num_experts) if every else self._expert_map.tolist()
        local = [expert for expert, place in enumerate(places) if place >= 0]
        # vLLM deals experts in turn only under a flag that is refused.
        assert local[-1] - local[0] == len(local) - 1
        self.local_range = [local[0], local[-1] + 1]

    def _get_quant_method(
        self, prefix: str, quant_config: Any, moe_config: FusedMoEConfig
    ) -> FusedMoEMethodBase:
        """The table of refusals lets no quantisation through but compressed-tensors' W8A8."""
        if needs := ", ".join(_unsupported_needs(self)):
            raise AccelError(
                f"The NPU does not support these experts ({prefix} needs {needs}). Serve a model "
                "whose experts are SwiGLU without bias, chosen by softmax or sigmoid scores."
            )
        if quant_config is None:
            return NpuExpertsMethod(moe_config)
        quant_config._add_fused_moe_to_target_scheme_map()
        names = (self.ckpt_gate_proj_name, self.ckpt_up_proj_name, self.ckpt_down_proj_name)
        scheme, *others = (quant_config.get_scheme_dict(self, f"{prefix}.0.{n}") for n in names)
        if any(other != scheme for other in others):
            raise AccelError(
                f"The projections of {prefix} are quantised in different ways. Use a checkpoint "
                "that treats an expert's gate, up and down projections alike."
            )
        if scheme is None:
            return NpuExpertsMethod(moe_config)
        static = not scheme["input_activations"].dynamic
        return NpuInt8ExpertsMethod(moe_config, scheme["weights"].strategy, static)
