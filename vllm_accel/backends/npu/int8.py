"""Eight-bit weights with a scale for each output, on npu_weight_quant_batchmatmul."""

import torch
import torch_npu

from vllm_accel.backends.low_precision import LowPrecisionMatmul, round_weight
from vllm_accel.backends.npu.weight_limits import MAX_SIDE

# An LM head may need several calls.
OUTPUTS_PER_CALL = MAX_SIDE // 128 * 128
# Where the original weight takes over. Not measured on a chip.
MAX_ROWS = 64


class Int8Matmul(LowPrecisionMatmul):
    bits = 8

    def __init__(self, weight: torch.Tensor, sensitive: bool = False) -> None:
        self._codes, self._scales = round_weight(weight, self.bits, weight.shape[1])
        # The operator's page recommends a transposed view for scales by output.
        self._parts = [
            (codes.t(), scales.view(-1))
            for codes, scales in zip(
                self._codes.split(OUTPUTS_PER_CALL),
                self._scales.split(OUTPUTS_PER_CALL),
                strict=True,
            )
        ]

    @staticmethod
    def unsupported_reason(inputs: int, dtype: torch.dtype) -> str | None:
        if dtype not in (torch.float16, torch.bfloat16):
            return f"{dtype} is not a 16-bit type"
        return f"more than {MAX_SIDE} inputs" if inputs > MAX_SIDE else None

    def load(self, weight: torch.Tensor, first_row: int = 0) -> None:
        codes, scales = round_weight(weight, self.bits, weight.shape[1])
        rows = slice(first_row, first_row + len(weight))
        self._codes[rows].copy_(codes)
        self._scales[rows].copy_(scales)

    def choose_row_limit(self, original: torch.Tensor) -> int:
        return MAX_ROWS

    def __call__(self, x: torch.Tensor, original: torch.Tensor | None = None) -> torch.Tensor:
        if original is not None and len(x) > MAX_ROWS:
            return torch.nn.functional.linear(x, original)
        x = x.contiguous()
        parts = [torch_npu.npu_weight_quant_batchmatmul(x, *part) for part in self._parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
