"""Experts with int8 activations, and weights of eight or four bits."""

from typing import Any

import torch
import torch_npu
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import FusedMoEConfig

from vllm_accel.backends.npu.expert_rows import COUNTS, ExpertRows, GroupedMethod
from vllm_accel.backends.npu.nz import store, to_nz
from vllm_accel.backends.npu.w8a8 import as_scale_bits, quantise, unpack_int4

# From the page of `npu_grouped_matmul_swiglu_quant_v2`.
MAX_FUSED_OUTPUTS = 10_240


class NpuInt8ExpertsMethod(GroupedMethod):
    """vLLM's own method insists on one of its in-tree kernels."""

    def __init__(
        self, moe: FusedMoEConfig, strategy: str = "channel", static: bool = False, bits: int = 8
    ) -> None:
        super().__init__(moe)
        self._strategy, self._static, self._bits = strategy, static, bits
        self.sorts_into_int8 = not static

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
        # At four bits the fused operator takes its width from the NZ storage's shape, which is
        # still that of the packed bytes and so four times too large.
        self._fuses_swiglu = self._bits == 8 and not self._static and 2 * inner <= MAX_FUSED_OUTPUTS

        def add(name: str, dtype: torch.dtype, *shape: int) -> None:
            parameter = nn.Parameter(torch.ones(num_experts, *shape, dtype=dtype), False)
            # `quant_method` tells vLLM's loader how to shard a scale.
            vars(parameter).update(attributes, quant_method=self._strategy)
            layer.register_parameter(name, parameter)

        for name, outputs, inputs, tensors in (
            ("w13", 2 * inner, hidden_size, (2,)),
            ("w2", hidden_size, inner, ()),
        ):
            scales = (outputs, 1) if self._strategy == "channel" else tensors
            add(f"{name}_weight", torch.int8, outputs * self._bits // 8, inputs)
            add(f"{name}_weight_scale", torch.float32, *scales)
            if self._static:
                add(f"{name}_input_scale", torch.float32)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("w13", "w2"):
            weight, fused = getattr(layer, f"{name}_weight"), name == "w13" and self._fuses_swiglu
            experts, outputs = len(weight), weight.shape[1] * 8 // self._bits
            scales = getattr(layer, f"{name}_weight_scale").view(experts, -1, 1)
            scales = scales.repeat(1, 1, outputs // scales.shape[1]).view(experts, outputs)
            tiled = to_nz(weight)
            if self._bits == 4:
                # The kernel takes 8 from every activation, and this gives it back. A checkpoint
                # has it too, but summed over fixed sixteenths of the inputs and not this rank's.
                sums = torch.stack([unpack_int4(expert).sum(1) for expert in weight])
                store(layer, f"{name}_correction", 8 * sums * scales)
                tiled, scales = tiled.view(torch.int32), as_scale_bits(scales)[:, None]
            elif not fused and self.moe.in_dtype == torch.bfloat16:
                scales = scales.bfloat16()  # the operator ties their type to that of its result
            store(layer, f"{name}_weight", tiled)
            store(layer, f"{name}_weight_scale", scales)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's modular kernels read that."""

    def run_experts(self, layer: Any, batch: ExpertRows) -> Tensor:
        def to_int8(name: str, rows: Tensor) -> tuple[Tensor, Tensor]:
            given = batch.by_row(getattr(layer, f"{name}_input_scale")) if self._static else None
            return quantise(rows, given)

        def project(name: str, codes: Tensor, row_scales: Tensor) -> Tensor:
            return batch.matmul(
                codes,
                getattr(layer, f"{name}_weight"),
                bias=[getattr(layer, f"{name}_correction")] if self._bits == 4 else None,
                scale=[getattr(layer, f"{name}_weight_scale")],
                per_token_scale=[row_scales],
                output_dtype=self.moe.in_dtype,
            )

        codes, scales = to_int8("w13", batch.rows) if self._static else (batch.rows, batch.scales)
        if self._fuses_swiglu:
            codes, scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
                codes,
                [layer.w13_weight],
                [layer.w13_weight_scale],
                scales,
                batch.counts,
                group_list_type=COUNTS,
            )
        else:
            codes, scales = to_int8("w2", torch_npu.npu_swiglu(project("w13", codes, scales)))
        return project("w2", codes, scales)
