"""Sparse attention: the indexer's cache write and choice, and attention to the chosen keys."""

import torch

from vllm_accel.backends.npu.trials import attends_sparsely
from vllm_accel.selftest.compare import DTYPES, case, expect
from vllm_accel.selftest.registry import check


@check("DeepSeek-V3.2 and GLM-5")
def choice_and_attention(device: torch.device) -> None:
    for dtype in DTYPES:
        # As in DeepSeek-V3.2 on one rank and GLM-5 on sixteen, and with a small count.
        for heads, index_heads, count in ((128, 64, 2048), (4, 32, 2048), (1, 32, 64)):
            with case(f"{dtype}, {heads} heads, {index_heads} index heads, {count} keys"):
                right = attends_sparsely(device, dtype, heads, index_heads, count)
                expect(right, "The chosen keys, or the attention to them, differ from the CPU's.")
