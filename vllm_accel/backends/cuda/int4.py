"""Four-bit weights with a scale for each 128 inputs."""

from functools import partial

import torch
from torch.nn import functional
from vllm.platforms import current_platform
from vllm.utils.math_utils import cdiv, round_up

from vllm_accel.backends import timing
from vllm_accel.backends.cuda import int4_kernel as kernel
from vllm_accel.backends.low_precision import LowPrecisionMatmul, round_weight
from vllm_accel.logger import logger

# By bits: past this many rows, cuBLAS with the original weight is as fast on an H200.
MAX_ROWS = {4: 64, 8: 16}
# The limits found on this GPU, by the shape of a weight's words. They are not the operator's
# arguments, because the drafter is compiled before they are measured.
_measured_rows: dict[torch.Size, int] = {}
# A smaller weight takes about as long as its launch, with either kernel.
_MIN_TIMED_WEIGHTS = 1 << 22
_TIMED_CALLS = 4
# A reload must fit beside the KV cache, so this many tiles are rounded at a time.
_TILES_AT_ONCE = 64
_TILE, _STEP = kernel.TILE.value, kernel.STEP.value


# An operator, because torch.compile traces once and would fix the choice for every size.
@torch.library.custom_op("vllm_accel::int4_matmul", mutates_args=())
def _matmul(
    x: torch.Tensor,
    words: torch.Tensor,
    scales: torch.Tensor,
    arrivals: torch.Tensor,
    outputs: int,
    original: torch.Tensor | None,
    max_rows: int,
) -> torch.Tensor:
    if original is not None and len(x) > _measured_rows.get(words.shape, max_rows):
        return functional.linear(x, original)
    return kernel.int4_matmul(x.contiguous(), words, scales, arrivals, outputs)


@_matmul.register_fake
def _(x, words, scales, arrivals, outputs, original, max_rows):
    return x.new_empty(x.shape[0], outputs)


class Int4Matmul(LowPrecisionMatmul):
    """A sensitive weight gets 8 bits: a second set of codes holds the first one's error."""

    def __init__(self, weight: torch.Tensor, sensitive: bool = False) -> None:
        self.bits = 8 if sensitive else 4
        self._max_rows = MAX_ROWS[self.bits]
        self._outputs, inputs = weight.shape
        tiles = round_up(self._outputs, kernel.WIDEST) // _TILE
        code_sets = 2 if sensitive else 1
        shape = (tiles, code_sets * cdiv(inputs, _STEP), _TILE)
        self._words = torch.zeros(*shape, 64, dtype=torch.int16, device=weight.device)
        self._scales = torch.zeros(shape, dtype=torch.int32, device=weight.device)
        self._arrivals = kernel.new_arrivals(weight.device)
        self.load(weight)

    @staticmethod
    def unsupported_reason(inputs: int, dtype: torch.dtype) -> str | None:
        if not current_platform.has_device_capability(80):
            return "the GPU is older than Ampere"
        return None if dtype in (torch.float16, torch.bfloat16) else f"{dtype} is not a 16-bit type"

    def load(self, weight: torch.Tensor, first_row: int = 0) -> None:
        self._arrivals.zero_()  # Memory that sleep discarded comes back with any contents.
        for index, rows in enumerate(weight.detach().split(_TILES_AT_ONCE * _TILE)):
            rows = functional.pad(rows, (0, -rows.shape[1] % _STEP, 0, -len(rows) % _TILE))
            codes, scales = round_weight(rows, 4, kernel.GROUP)
            if self.bits == 8:
                errors = rows - codes * scales.float().repeat_interleave(kernel.GROUP, 1)
                error_codes, error_scales = round_weight(errors.to(rows.dtype), 4, kernel.GROUP)
                codes = torch.cat([codes, error_codes], 1)
                scales = torch.cat([scales, error_scales], 1)
            words, packed_scales = kernel.pack(codes, scales)
            first_tile = first_row // _TILE + index * _TILES_AT_ONCE
            tiles = slice(first_tile, first_tile + len(words))
            self._words[tiles].copy_(words)
            self._scales[tiles].copy_(packed_scales)

    def choose_row_limit(self, original: torch.Tensor) -> int:
        if original.numel() < _MIN_TIMED_WEIGHTS or self._words.shape in _measured_rows:
            return _measured_rows.get(self._words.shape, self._max_rows)
        # Between two drafts, the target's pass pushes these weights out of the L2 cache.
        cache_bytes = torch.cuda.get_device_properties(original.device).L2_cache_size
        cache_filler = torch.zeros(2 * cache_bytes // 4, device=original.device)

        def from_memory(multiply: partial[torch.Tensor]) -> None:
            for _ in range(_TIMED_CALLS):
                cache_filler.sum()
                multiply()

        limit = 0
        for rows in kernel.LAUNCHES:
            if rows > self._max_rows:
                continue
            x = original.new_ones(rows, original.shape[1])
            with_int4, with_cublas = partial(self, x), partial(functional.linear, x, original)
            with_int4()  # A capture cannot compile a kernel or set cuBLAS up.
            with_cublas()
            ours, theirs = timing.time_from_graphs(
                partial(from_memory, with_int4), partial(from_memory, with_cublas)
            )
            if ours > theirs:
                logger.info(
                    "vllm_accel: the lean drafter's %d x %d layers use their original weights "
                    "above %d rows, which is faster on this GPU.",
                    *original.shape,
                    limit,
                )
                break
            limit = rows
        _measured_rows[self._words.shape] = limit
        return limit

    def __call__(self, x: torch.Tensor, original: torch.Tensor | None = None) -> torch.Tensor:
        return _matmul(
            x, self._words, self._scales, self._arrivals, self._outputs, original, self._max_rows
        )
