"""LoRA, with several adapters in one graph."""

from typing import Final

import torch
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping

from vllm_accel.backends.npu.lora import NpuPunicaWrapper, arrange_b
from vllm_accel.selftest.compare import DTYPES, capture, case, expect_rows_close, normal
from vllm_accel.selftest.registry import check

_LOADED: list[int | None] = [7, 3, 9]  # the id of the adapter in each slot
_ROWS, _INPUTS, _OUTPUTS = 5, 64, (48, 16)
_RANK: Final = 8


def _expected(base: Tensor, x: Tensor, a: list[Tensor], b: list[Tensor], ids: list[int]) -> Tensor:
    result = base.float()
    for row, lora_id in enumerate(ids):
        if lora_id:
            slot = _LOADED.index(lora_id)
            products = (w[slot, 0].float() @ v[slot, 0].float() for v, w in zip(a, b, strict=True))
            result[row] += torch.cat(list(products)) @ x[row].float()
    return result


def _check_adapters(device: torch.device, dtype: torch.dtype) -> None:
    wrapper = NpuPunicaWrapper(8, 8, device, LoRAConfig(max_loras=3, max_lora_rank=_RANK))
    a = [normal(3, 1, _RANK, _INPUTS, dtype=dtype) / 8 for _ in _OUTPUTS]
    b = [normal(3, 1, outputs, _RANK, dtype=dtype) for outputs in _OUTPUTS]
    a[0][2] = b[0][2] = torch.nan  # a broken adapter, which must not reach the others' requests
    x, base = normal(_ROWS, _INPUTS, dtype=dtype), normal(_ROWS, sum(_OUTPUTS), dtype=dtype)
    held_a, held_b = (tuple(weight.to(device) for weight in weights) for weights in (a, b))
    for lora_b in held_b:
        arrange_b(lora_b)
    held_x, held_base = x.to(device), base.to(device)

    def forward() -> tuple[Tensor, Tensor, Tensor]:
        whole, sharded, logits = (held_base.clone() for _ in range(3))
        wrapper.add_lora_linear(whole, held_x, held_a, held_b, 1.0, _OUTPUTS)
        low_rank = torch.zeros(len(a), _ROWS, _RANK, device=device)
        wrapper.add_shrink(low_rank, held_x, held_a, 1.0)
        wrapper.add_expand(sharded, low_rank, held_b, _OUTPUTS)
        wrapper.add_lora_logits(logits, held_x, held_a[0], held_b[0], 1.0)
        return whole, sharded, logits

    def activate(ids: list[int]) -> None:
        wrapper.update_metadata(LoRAMapping(tuple(ids), tuple(ids[::-1])), _LOADED, 3, 100)

    activate([7] * _ROWS)
    graph, (whole, sharded, logits) = capture(forward)
    for ids in ([3, 0, 7, 7, 3], [0, 0, 3, 7, 0]):
        activate(ids)
        graph.replay()
        expected = _expected(base, x, a, b, ids)
        expect_rows_close(whole, expected)
        expect_rows_close(sharded, expected)
        first = slice(_OUTPUTS[0])
        expect_rows_close(logits[:, first], _expected(base, x, a, b, ids[::-1])[:, first])


@check("--enable-lora", "merge the adapter into the weights")
def adapters_in_a_graph(device: torch.device) -> None:
    for dtype in DTYPES:
        with case(dtype):
            _check_adapters(device, dtype)
