"""ModelSlim's layers: NZ weights, offsets, four bits and the fused quantising operators."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_accel.backends.npu import int8_experts
from vllm_accel.backends.npu.modelslim.config import ModelSlimConfig
from vllm_accel.backends.npu.modelslim.model import NormIntoInt8
from vllm_accel.compat.patching import patched
from vllm_accel.config.modelslim import DYNAMIC, INT4, STATIC, Description
from vllm_accel.selftest.compare import DTYPES, case, expect_close, expect_rows_close, normal
from vllm_accel.selftest.npu.experts import Checkpoint, check_experts
from vllm_accel.selftest.registry import check

_INPUTS, _OUTPUTS = 256, 128
_SCALE, _OFFSET = 1 / 16, 5.0
_SIXTEEN_BITS = "serve a checkpoint that is not quantised"


class _ModelSlimCheckpoint(Checkpoint):
    def __init__(
        self, shapes: dict[str, tuple[int, int]], dtype: torch.dtype, kind: str | None
    ) -> None:
        self.dtype, self.activations, self._kind = dtype, "dynamic", kind
        self.tensors, self._weights = {}, {}
        peak = 7 if kind == INT4 else 127
        for name, shape in shapes.items():
            codes = torch.randint(-peak, peak + 1, shape, dtype=torch.int8)
            scales = ((0.5 + torch.rand(shape[0], 1)) / 8 / peak).bfloat16().float()
            self._weights[name] = codes * scales
            own = {"weight": codes[1::2] << 4 | codes[::2] & 15 if kind == INT4 else codes}
            if kind == STATIC:
                own["input_scale"], own["input_offset"] = torch.tensor([[_SCALE], [_OFFSET]])
                own["deq_scale"] = _SCALE * scales[:, 0]
                own["quant_bias"] = (-_OFFSET * codes.sum(1)).int()
            else:
                own["weight_scale"] = scales
            self.tensors |= {f"{name}.{part}": tensor for part, tensor in own.items()}

    def quant_config(self) -> Any:
        prefixes = ("", "model.layers.0.mlp.experts.")
        names = (prefix + name for prefix, name in product(prefixes, self.tensors))
        return ModelSlimConfig(Description.parse(dict.fromkeys(names, self._kind)))

    def linear(self, device: torch.device) -> Any:
        with device, set_default_torch_dtype(self.dtype):
            layer = ReplicatedLinear(
                _INPUTS, _OUTPUTS, bias=False, quant_config=self.quant_config(), prefix="proj"
            )
        for name, tensor in self.tensors.items():
            parameter = getattr(layer, name.removeprefix("proj."))
            parameter.weight_loader(parameter, tensor)
        layer.quant_method.process_weights_after_loading(layer)
        return layer

    def exact(self, x: Tensor) -> Tensor:
        return x.float() @ self._weights["proj"].T


def _linear_checkpoint(dtype: torch.dtype, kind: str) -> _ModelSlimCheckpoint:
    return _ModelSlimCheckpoint({"proj": (_OUTPUTS, _INPUTS)}, dtype, kind)


@check("ModelSlim checkpoints", _SIXTEEN_BITS)
def linear(device: torch.device) -> None:
    for dtype, kind in product(DTYPES, (STATIC, DYNAMIC)):
        checkpoint, x = _linear_checkpoint(dtype, kind), normal(5, _INPUTS, dtype=dtype)
        with case(f"{dtype}, {kind}"):
            expect_rows_close(checkpoint.linear(device)(x.to(device))[0], checkpoint.exact(x), 0.04)


@check("Qwen3 and GLM in ModelSlim's W8A8", "pass --dtype float16")
def norm_into_int8(device: torch.device) -> None:
    checkpoint = _linear_checkpoint(torch.bfloat16, STATIC)
    x, residual, weight, bias = normal(5, _INPUTS), normal(5, _INPUTS), *normal(2, _INPUTS) / 4
    layer, norm = checkpoint.linear(device), RMSNorm(_INPUTS)
    norm.weight, norm.bias = (torch.nn.Parameter(v.to(device), False) for v in (1 + weight, bias))
    codes, total = NormIntoInt8(norm, layer)(x.to(device), residual.to(device))
    expect_close(total, x + residual)
    normed = torch.rms_norm(x.float() + residual, [_INPUTS], 1 + weight.float()) + bias
    expect_rows_close(layer(codes)[0], checkpoint.exact(normed), 0.04)


@check("mixture-of-experts models in ModelSlim's W4A8_DYNAMIC", "serve a W8A8 checkpoint")
def four_bit_experts(device: torch.device) -> None:
    for dtype in DTYPES:
        with case(dtype):
            check_experts(device, dtype, INT4, _ModelSlimCheckpoint)


@check("quantised experts with more than 5,120 channels a rank", "raise --tensor-parallel-size")
def experts_too_wide_to_fuse(device: torch.device) -> None:
    with patched(int8_experts, "MAX_FUSED_OUTPUTS", 0):
        check_experts(device, torch.bfloat16, DYNAMIC, _ModelSlimCheckpoint)
