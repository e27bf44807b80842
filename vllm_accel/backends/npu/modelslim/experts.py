"""ModelSlim's experts."""

from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig

from vllm_accel.backends.npu.int8_experts import NpuInt8ExpertsMethod
from vllm_accel.backends.npu.modelslim.tensors import accept_unused, converting, scale_column
from vllm_accel.config.modelslim import INT4, MIXED, STATIC


class ModelSlimExpertsMethod(NpuInt8ExpertsMethod):
    """Activations get a scale for each token even in W8A8: the grouped matmul takes no offsets."""

    def __init__(self, moe: FusedMoEConfig, kind: str) -> None:
        super().__init__(moe, bits=4 if kind == INT4 else 8)
        self._has_folded_scales = kind == STATIC
        self._unused = ["weight_offset", "scale_bias", "input_offset", "quant_bias"]
        if kind == MIXED:
            self._unused += ["input_scale", "deq_scale"]

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: object,  # for vLLM's loader, on each parameter
    ) -> None:
        inner = intermediate_size_per_partition
        super().create_weights(layer, num_experts, hidden_size, inner, params_dtype, **attributes)
        for name in ("w13", "w2"):
            accept_unused(layer, *(f"{name}_{tensor}" for tensor in self._unused))
            scales = getattr(layer, f"{name}_weight_scale")
            if self._has_folded_scales:
                for tensor, shape in (("deq_scale", scales.shape), ("input_scale", [num_experts])):
                    parameter = nn.Parameter(scales.new_ones(shape), requires_grad=False)
                    vars(parameter).update(vars(scales))
                    layer.register_parameter(f"{name}_{tensor}", parameter)
                scales = getattr(layer, f"{name}_deq_scale")
            scales.weight_loader = converting(scales.weight_loader, scale_column)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("w13", "w2") if self._has_folded_scales else ():
            folded, of_inputs = (getattr(layer, f"{name}_{s}_scale") for s in ("deq", "input"))
            getattr(layer, f"{name}_weight_scale").data.copy_(folded / of_inputs[:, None, None])
        super().process_weights_after_loading(layer)
