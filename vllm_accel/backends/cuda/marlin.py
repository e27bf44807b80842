"""Four- and eight-bit weights on vLLM's Marlin kernel."""

import torch
from vllm import _custom_ops as ops
from vllm.model_executor.layers.quantization.utils import marlin_utils
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    pack_quantized_values_into_int32,
)
from vllm.platforms import current_platform
from vllm.scalar_type import scalar_types

from vllm_accel.backends.low_precision import LowPrecisionMatmul, round_weight

MAX_ROWS = 64
_CODES = {4: scalar_types.uint4b8, 8: scalar_types.uint8b128}


# An operator, because torch.compile traces once and would fix the choice for every size.
@torch.library.custom_op("vllm_accel::marlin_matmul", mutates_args=())
def _matmul(
    x: torch.Tensor,
    packed: torch.Tensor,
    scales: torch.Tensor,
    locks: torch.Tensor,
    bits: int,
    original: torch.Tensor | None,
) -> torch.Tensor:
    (rows, inputs), outputs = x.shape, scales.shape[1]
    if original is not None and rows > MAX_ROWS:
        return torch.nn.functional.linear(x, original)
    return ops.marlin_gemm(
        x.contiguous(),
        None,
        packed,
        None,
        scales,
        None,
        None,
        locks,
        _CODES[bits],
        rows,
        outputs,
        inputs,
        use_fp32_reduce=True,
    )


@_matmul.register_fake
def _(x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, *_: object) -> torch.Tensor:
    return x.new_empty(x.shape[0], scales.shape[1])


class MarlinMatmul(LowPrecisionMatmul):
    def __init__(self, weight: torch.Tensor, sensitive: bool = False) -> None:
        self.bits = 8 if sensitive else 4
        self.packed, self.scales = _pack(weight, self.bits)
        self.locks = marlin_utils.marlin_make_workspace_new(
            weight.device, marlin_utils.MARLIN_MAX_BLOCKS_PER_SM
        )

    @staticmethod
    def refusal(outputs: int, inputs: int, dtype: torch.dtype) -> str | None:
        if not current_platform.has_device_capability(80):
            return "the GPU is older than Ampere"
        if dtype not in (torch.float16, torch.bfloat16):
            return f"{dtype} is not a 16-bit type"
        if outputs % 64 or inputs % 64 or (outputs % 128 and inputs % 128):
            return "not whole tiles of 64 by 128"
        return None

    def load(self, weight: torch.Tensor) -> None:
        for old, new in zip((self.packed, self.scales), _pack(weight, self.bits), strict=True):
            old.copy_(new)

    def __call__(self, x: torch.Tensor, original: torch.Tensor | None = None) -> torch.Tensor:
        return _matmul(x, self.packed, self.scales, self.locks, self.bits, original)


def _pack(weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, inputs = weight.shape
    group = 64 if inputs % 128 else 128
    codes, scales = round_weight(weight, bits, group)
    words = pack_quantized_values_into_int32(
        codes.int().add_(_CODES[bits].bias), _CODES[bits], packed_dim=1
    )
    return (
        ops.gptq_marlin_repack(words.t().contiguous(), inputs, outputs, bits),
        marlin_utils.marlin_permute_scales(scales.t().contiguous(), inputs, outputs, group),
    )
