"""The lean drafter's 4-bit product, after its memory was discarded."""

import torch


def test_loading_a_weight_restores_everything_that_a_product_reads(where):
    from vllm_accel.backends.cuda.int4 import Int4Matmul

    # So many inputs that they are split between programs, which count their arrivals.
    weight = torch.randn(64, 2048, dtype=torch.float16, device=where)
    x = torch.randn(2, 2048, dtype=torch.float16, device=where)
    multiply = Int4Matmul(weight)
    expected = multiply(x)
    for value in vars(multiply).values():
        if isinstance(value, torch.Tensor):
            value.fill_(100)
    multiply.load(weight)
    assert torch.equal(multiply(-x), -expected)
