"""ModelSlim's linear layers."""

from math import isclose
from typing import Any

import torch
import torch_npu
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import (
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)
from vllm.model_executor.parameter import (
    ChannelQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)

from vllm_accel.backends.npu.modelslim.tensors import (
    Loader,
    accept_unused,
    converting,
    scale_column,
)
from vllm_accel.backends.npu.nz import store
from vllm_accel.backends.npu.w8a8 import as_scale_bits, int8_linear, tile_weight, unpack_int4
from vllm_accel.config.modelslim import INT4, MIXED, STATIC
from vllm_accel.errors import AccelError


def linear_method(kind: str) -> LinearMethodBase:
    return ModelSlimStaticMethod() if kind == STATIC else ModelSlimDynamicMethod(kind)


def _add_weight(layer: Any, outputs: int, inputs: int, loader: Loader) -> None:
    codes = torch.empty(outputs, inputs, dtype=torch.int8)
    layer.weight = ModelWeightParameter(data=codes, input_dim=1, output_dim=0, weight_loader=loader)


def _by_output(values: Tensor, loader: Loader) -> ChannelQuantScaleParameter:
    return ChannelQuantScaleParameter(data=values, output_dim=0, weight_loader=loader)


@register_weight_loader_v2_supported_method
class ModelSlimDynamicMethod(LinearMethodBase):
    """A scale for each token. Four-bit weights are widened: only the grouped matmul takes them."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Loader,  # only `weight_loader`
    ) -> None:
        outputs, loader = sum(output_partition_sizes), attributes["weight_loader"]
        widening = converting(loader, lambda packed: unpack_int4(packed).to(torch.int8))
        _add_weight(
            layer, outputs, input_size_per_partition, widening if self._kind == INT4 else loader
        )
        scales = torch.ones(outputs, 1, dtype=torch.float32)
        layer.weight_scale = _by_output(scales, converting(loader, scale_column))
        accept_unused(layer, "weight_offset", "scale_bias")
        if self._kind == MIXED:
            accept_unused(layer, "input_scale", "input_offset", "deq_scale", "quant_bias")

    def process_weights_after_loading(self, layer: Any) -> None:
        tile_weight(layer)
        store(layer, "weight_scale", layer.weight_scale.data.flatten())

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        codes, row_scales = torch_npu.npu_dynamic_quant(x)
        return int8_linear(layer, codes, layer.weight_scale, row_scales, bias, x.dtype)


@register_weight_loader_v2_supported_method
class ModelSlimStaticMethod(LinearMethodBase):
    """One scale and one offset for all inputs.

    `deq_scale` is the input's scale times the weight's. `quant_bias` is added before it, and holds
    both the layer's bias and what the input's offset adds to the product.
    """

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Loader,  # only `weight_loader`
    ) -> None:
        outputs, loader = sum(output_partition_sizes), attributes["weight_loader"]
        self._dtype = params_dtype
        self._is_random = get_current_vllm_config().load_config.load_format == "dummy"
        _add_weight(layer, outputs, input_size_per_partition, loader)
        scales = torch.ones(outputs, 1, dtype=torch.float32)
        layer.deq_scale = _by_output(scales, converting(loader, scale_column))
        layer.quant_bias = _by_output(torch.zeros(outputs, dtype=torch.int32), loader)
        for name in ("input_scale", "input_offset"):
            by_part = torch.ones(len(output_partition_sizes), dtype=torch.float32)
            setattr(layer, name, PerTensorScaleParameter(data=by_part, weight_loader=loader))
        accept_unused(layer, "weight_scale", "weight_offset")

    def process_weights_after_loading(self, layer: Any) -> None:
        inputs = layer.weight.shape[1]
        scale, offset = (self._shared(layer, name) for name in ("input_scale", "input_offset"))
        # The quantisers take these in the input's type, and one for each column.
        for name, value in (("scale", scale), ("multiplier", 1 / scale), ("offset", offset)):
            store(layer, f"input_{name}", layer.weight.new_full([inputs], value, dtype=self._dtype))
        scales = layer.deq_scale.data.flatten()
        store(layer, "deq_scale", as_scale_bits(scales) if self._dtype == torch.float16 else scales)
        tile_weight(layer)

    def _shared(self, layer: Any, name: str) -> float:
        if self._is_random:  # one over a random scale may not fit in float16
            return 1.0
        first, *others = getattr(layer, name).tolist()
        if not all(isclose(other, first, rel_tol=1e-3) for other in others):
            raise AccelError(
                f"The parts of {layer.prefix} read one input, but the checkpoint gives each "
                f"another {name}. Quantise it again, with the parts calibrated together."
            )
        return float(first)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype != torch.int8:  # or the norm before it has done this
            x = torch_npu.npu_quantize(
                x, layer.input_multiplier, layer.input_offset, torch.qint8, -1, False
            )
        # The ranks' results are summed, so one of them adds it for all.
        added_elsewhere = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
        quant_bias = None if added_elsewhere else layer.quant_bias
        return int8_linear(layer, x, layer.deq_scale, None, quant_bias, self._dtype)
