"""Mixture of experts on torch_npu's routing and grouped matmul. Importing this registers it."""

from collections.abc import Iterator
from typing import Any

import torch_npu
from torch import Tensor
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEMethodBase,
    RoutedExperts,
    UnquantizedFusedMoEMethod,
)

from vllm_accel.backends.npu.expert_rows import ExpertRows, GroupedMethod
from vllm_accel.backends.npu.int8_experts import NpuInt8ExpertsMethod
from vllm_accel.backends.npu.modelslim.config import ModelSlimConfig
from vllm_accel.backends.npu.modelslim.experts import ModelSlimExpertsMethod
from vllm_accel.backends.npu.routers import NORM_TYPES
from vllm_accel.config.modelslim import FLOAT
from vllm_accel.errors import AccelError


# vLLM's class is also an `nn.Module`, whose `apply` it hides in the same way.
class NpuExpertsMethod(GroupedMethod, UnquantizedFusedMoEMethod):  # type: ignore[misc]
    """16-bit weights, which vLLM creates and loads."""

    def run_experts(self, layer: Any, batch: ExpertRows) -> Tensor:
        gated = torch_npu.npu_swiglu(batch.matmul(batch.rows, layer.w13_weight.mT))
        return batch.matmul(gated, layer.w2_weight.mT)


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
    _expert_map: Tensor | None  # None if this rank has every expert

    def update_expert_map_info(self) -> None:
        super().update_expert_map_info()
        expert_map = self._expert_map
        places = range(self.global_num_experts) if expert_map is None else expert_map.tolist()
        local = [expert for expert, place in enumerate(places) if place >= 0]
        # They are consecutive, since round-robin placement is refused.
        assert local[-1] - local[0] == len(local) - 1
        self.local_range = [local[0], local[-1] + 1]

    def _get_quant_method(
        self, prefix: str, quant_config: Any, moe_config: FusedMoEConfig
    ) -> FusedMoEMethodBase:
        """The table of refusals lets through only ModelSlim and compressed-tensors' W8A8."""
        if needs := ", ".join(_unsupported_needs(self)):
            raise AccelError(
                f"The NPU does not support these experts ({prefix} needs {needs}). Serve a model "
                "whose experts are SwiGLU without bias, chosen by softmax or sigmoid scores."
            )
        if quant_config is None:
            return NpuExpertsMethod(moe_config)
        names = (self.ckpt_gate_proj_name, self.ckpt_up_proj_name, self.ckpt_down_proj_name)
        if isinstance(quant_config, ModelSlimConfig):
            if (kind := quant_config.type_of(*(f"{prefix}.0.{n}" for n in names))) == FLOAT:
                return NpuExpertsMethod(moe_config)
            return ModelSlimExpertsMethod(moe_config, kind)
        quant_config._add_fused_moe_to_target_scheme_map()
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
