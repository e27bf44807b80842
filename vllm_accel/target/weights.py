"""Finds a linear layer's or an expert's weights, in the layout that vLLM's backend left them."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Dynamic128Sym,
    kFp8DynamicTokenSym,
    kFp8StaticTensorSym,
)
from vllm.utils.math_utils import cdiv

from vllm_accel.backends.fused_pass import FP8_GROUP, Experts, Fp8, Linear
from vllm_accel.target import NotCovered

# These go by name, because importing some of them needs packages that may be missing.
_FP8_METHODS = (
    "Fp8LinearMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "Fp8PerBlockOnlineLinearMethod",
    "Fp8PtpcOnlineLinearMethod",
    "CompressedTensorsLinearMethod",
)
# The kernels that keep a weight [inputs, outputs], and those that keep it as it is published.
_TRANSPOSING_KERNELS = (
    "CutlassFp8LinearKernel",
    "FlashInferFp8LinearKernel",
    "PerTensorTorchFp8LinearKernel",
    "ChannelWiseTorchFp8LinearKernel",
)
_BLOCK_KERNELS = (
    "CutlassFp8BlockLinearKernel",
    "TritonFp8BlockLinearKernel",
    "DeepGemmFp8BlockLinearKernel",
    "FlashInferFp8DeepGemmDynamicBlockLinearKernel",
)
_FP8_EXPERT_BACKENDS = ("TRITON", "DEEPGEMM", "VLLM_CUTLASS")
_16_BIT_EXPERT_BACKENDS = ("TRITON", "FLASHINFER_CUTLASS", "FLASHINFER_CUTEDSL")


def read_linear(parent: Any, name: str) -> Linear:
    layer: Any = getattr(parent, name, None)
    if not isinstance(layer, LinearBase):
        raise NotCovered(f"its layers have no {name} of vLLM's")
    return _read_linear(layer)


def _read_linear(layer: Any) -> Linear:
    method = layer.quant_method
    if type(method) is UnquantizedLinearMethod:
        return Linear(layer.weight, layer.bias)
    kernel = getattr(getattr(layer, "scheme", method), "fp8_linear", None)
    if type(method).__name__ not in _FP8_METHODS or kernel is None:
        raise NotCovered("its weights are quantised, but not to FP8")
    if type(kernel).__name__ not in _TRANSPOSING_KERNELS + _BLOCK_KERNELS:
        raise NotCovered(f"{type(kernel).__name__} keeps its weights in a layout of its own")
    rounding = kernel.config.activation_quant_key
    if rounding not in (kFp8Dynamic128Sym, kFp8DynamicTokenSym, kFp8StaticTensorSym):
        raise NotCovered(f"it rounds its activations to {rounding}")
    weight = layer.weight if type(kernel).__name__ in _BLOCK_KERNELS else layer.weight.t()
    if weight.shape != (layer.output_size, layer.input_size):
        raise NotCovered("its weights are padded")
    scales = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
    input_scale = layer.input_scale if rounding == kFp8StaticTensorSym else None
    fp8 = _fp8(weight, scales, rounding == kFp8Dynamic128Sym, input_scale)
    return Linear(weight, layer.bias, fp8)


def _fp8(
    weight: torch.Tensor, scales: torch.Tensor, grouped: bool, input_scale: torch.Tensor | None
) -> Fp8:
    *experts, outputs, inputs = weight.shape
    if grouped:
        rows, groups = FP8_GROUP, cdiv(inputs, FP8_GROUP)
    else:
        by_channel = scales.numel() == weight.shape[:-1].numel()
        rows, groups = 1 if by_channel else outputs, 1
    shape = torch.Size((*experts, cdiv(outputs, rows), groups))
    fits = scales.shape == shape if grouped else scales.numel() == shape.numel()
    plain = scales.dtype == torch.float32 and scales.is_contiguous()
    if not (fits and plain and weight.dtype == torch.float8_e4m3fn):
        raise NotCovered("vLLM keeps its FP8 scales in a layout of their own")
    if input_scale is not None and input_scale.numel() != 1:
        raise NotCovered("each of its experts rounds its inputs by a scale of its own")
    return Fp8(scales.view(shape), rows, grouped, input_scale)


def read_experts(block: Any) -> Experts:
    """All but a shared expert."""
    router, routed, gate = block.experts.router, block.experts.routed_experts, block.gate
    if type(router).__name__ != "FusedTopKRouter" or router.scoring_func != "softmax":
        raise NotCovered(f"its router is a {type(router).__name__}")
    if type(gate.quant_method) is not UnquantizedLinearMethod or gate.weight.itemsize != 2:
        raise NotCovered("its router is not 16-bit")
    if routed.activation.name != "SILU" or routed.swiglu_limit is not None:
        raise NotCovered(f"its experts' activation is {routed.activation.name}")
    gate_up, down, backend = _expert_linears(routed)
    inner = down.weight.shape[2]
    if gate_up.weight.shape != (len(gate.weight), 2 * inner, gate.weight.shape[1]):
        raise NotCovered("its experts are padded")
    return Experts(
        router=gate.weight,
        top_k=router.top_k,
        renormalize=router.renormalize,
        gate_up=gate_up,
        down=down,
        run=32 if backend == "FLASHINFER_CUTEDSL" else inner,
        up_first=backend.startswith("FLASHINFER"),
    )


def _expert_linears(routed: Any) -> tuple[Linear, Linear, str]:
    """The two weights, and the name of the backend that laid them out."""
    method = routed.quant_method
    if hasattr(method, "unquantized_backend"):
        backend, known = method.unquantized_backend.name, _16_BIT_EXPERT_BACKENDS
    elif hasattr(method, "fp8_backend") and method.moe_quant_config.use_fp8_w8a8:
        backend, known = method.fp8_backend.name, _FP8_EXPERT_BACKENDS
    else:
        raise NotCovered("its experts' weights and activations are neither 16-bit nor FP8")
    if backend not in known:
        raise NotCovered(f"the {backend} backend keeps its experts in a layout of its own")
    first, second = routed.w13_weight, routed.w2_weight
    if hasattr(method, "unquantized_backend"):
        return Linear(first), Linear(second), backend
    quant = method.moe_quant_config
    grouped = quant.block_shape == [FP8_GROUP, FP8_GROUP]
    if not (grouped or quant.per_act_token_quant or quant.a1_scale is not None):
        raise NotCovered("its experts round a whole batch by one scale")
    return (
        Linear(first, fp8=_fp8(first, quant.w1_scale, grouped, quant.a1_scale)),
        Linear(second, fp8=_fp8(second, quant.w2_scale, grouped, quant.a2_scale)),
        backend,
    )
