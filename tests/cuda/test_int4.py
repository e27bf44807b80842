"""The lean drafter's 4-bit weights, after their memory was discarded."""

import pytest
import torch


@pytest.mark.parametrize("sensitive", [False, True])
def test_loading_a_weight_restores_everything_that_a_product_reads(where, sensitive):
    from vllm_accel.backends.cuda.int4 import Int4Matmul, kernel

    # So many inputs that they are split between programs, which count their arrivals.
    weight = torch.randn(kernel.WIDEST, 2048, dtype=torch.float16, device=where)
    fresh, woken = Int4Matmul(weight, sensitive), Int4Matmul(weight, sensitive)
    tensors = {name: t for name, t in vars(woken).items() if isinstance(t, torch.Tensor)}
    for tensor in tensors.values():
        tensor.fill_(100)
    woken.load(weight)
    for name, tensor in tensors.items():
        assert torch.equal(tensor, getattr(fresh, name)), name
    if where.type == "cuda":  # Triton's interpreter cannot run the kernel's assembly.
        assert torch.equal(woken(weight[:2]), fresh(weight[:2]))


def test_a_weight_may_be_loaded_in_parts(where):
    from vllm_accel.backends.cuda.int4 import Int4Matmul

    weight = torch.randn(208, 256, dtype=torch.float16, device=where)
    whole, in_parts = Int4Matmul(weight), Int4Matmul(-weight)
    in_parts.load(weight[128:], first_row=128)
    in_parts.load(weight[:128])
    assert torch.equal(in_parts._words, whole._words)
    assert torch.equal(in_parts._scales, whole._scales)
