"""torch_npu's other fused operators, each against a second formula, and their rules."""

import pytest
import torch
import torch_npu
from torch.nn import functional


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).npu()


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).npu()


def assert_close(result, expected):
    torch.testing.assert_close(result.cpu(), expected, atol=1e-5, rtol=1e-5)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_norms():
    x, residual, gamma = random(3, 8), random(3, 8), random(8)
    normed, _ = torch_npu.npu_rms_norm(x, gamma, 0.5)
    assert_close(normed, functional.rms_norm(x.cpu(), [8], gamma.cpu(), 0.5))
    normed, rstd, total = torch_npu.npu_add_rms_norm(x, residual, gamma, 0.5)
    assert_close(total, x.cpu() + residual.cpu())
    assert_close(normed, functional.rms_norm(total.cpu(), [8], gamma.cpu(), 0.5))
    assert_close(rstd * total * gamma, normed.cpu())


def test_swiglu():
    x = random(3, 8)
    gate, up = x.cpu().split(4, 1)
    assert_close(torch_npu.npu_swiglu(x), gate * gate.sigmoid() * up)


@pytest.mark.parametrize("mode", ["half", "interleaved"])
def test_mrope_turns_pairs_as_complex_numbers_and_passes_the_rest(mode):
    angles, inputs = torch.randn(9, 8), (random(2, 3 * 32), random(2, 32))
    cache = torch.cat([angles.cos(), angles.sin()], 1).npu()
    outputs = torch_npu.npu_mrope(integers(7, 2), *inputs, cache, 32, rotary_mode=mode)

    def pairs(heads):
        parts = (heads[..., :8], heads[..., 8:16])
        return torch.complex(*parts if mode == "half" else (heads[..., :16:2], heads[..., 1:16:2]))

    for before, after in zip(inputs, outputs, strict=True):
        before, after = (tensor.cpu().view(2, -1, 32) for tensor in (before, after))
        assert_close(pairs(after), pairs(before) * (1j * angles[[7, 2], None]).exp())
        assert_close(after[..., 16:], before[..., 16:])


def test_rotary_mul():
    x, angles = torch.randn(1, 3, 2, 8), torch.randn(1, 3, 1, 4)
    both = angles.repeat(1, 1, 1, 2)
    result = torch_npu.npu_rotary_mul(x.npu(), both.cos().npu(), both.sin().npu())
    expected = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
    assert_close(result, torch.cat([expected.real, expected.imag], -1))


def scatter(slots=(0, 1, 2), key=None, **options):
    key, value = random(3, 2, 8) if key is None else key, random(3, 2, 8)
    caches = torch.zeros(2, 2, 4, 2, 8, device="npu")
    options = {"cache_mode": "Norm"} | options
    torch_npu.npu_scatter_pa_kv_cache(key, value, *caches, integers(*slots), **options)
    return torch.stack([key, value]).cpu(), caches.flatten(1, 2).cpu()


def test_scatter_writes_its_slots_alone_and_spoils_a_repeated_one():
    new, cache = scatter([6, 1, 1])
    assert torch.equal(cache[:, 6], new[:, 0])
    assert not cache[:, [0, 2, 3, 4, 5, 7]].any()
    assert not torch.isin(cache[:, 1], new).any()


def test_scatter_skips_a_negative_slot():
    new, cache = scatter([-1, 7, -129])
    assert torch.equal(cache[:, 7], new[:, 1])
    assert not cache[:, :7].any()


def mrope(position=0, size=32, dtype=torch.float16):
    heads = random(1, size, dtype=torch.float16)
    torch_npu.npu_mrope(integers(position), heads, heads, random(4, size, dtype=dtype), size)


def int8_matmul(outputs=4, scales=1):
    x, scale = random(1, 2, dtype=torch.float16), random(scales, dtype=torch.float16)
    torch_npu.npu_weight_quant_batchmatmul(x, random(2, outputs, dtype=torch.int8), scale)


BROKEN = {
    "`gamma` must match": lambda: torch_npu.npu_rms_norm(random(2, 8), random(4)),
    "2 to 8 dimensions": lambda: torch_npu.npu_rms_norm(random(8), random(8)),
    "`gamma` must be torch.float16": lambda: torch_npu.npu_add_rms_norm(
        *random(2, 3, 8, dtype=torch.float16), random(8)
    ),
    "none empty": lambda: torch_npu.npu_add_rms_norm(*random(2, 0, 8), random(8)),
    "`input` must be contiguous": lambda: torch_npu.npu_swiglu(random(4, 4).t()),
    "even size": lambda: torch_npu.npu_swiglu(random(2, 3)),
    "multiples of 32": lambda: mrope(size=16),
    "`cos_sin_cache` must be torch.float16": lambda: mrope(dtype=torch.float32),
    "index the 4 rows": lambda: mrope(position=-1),
    "`r1` and `r2` must": lambda: torch_npu.npu_rotary_mul(random(1, 3, 2, 8), *random(2, 3, 1, 8)),
    "at most 65535": lambda: int8_matmul(outputs=65_536),
    "`antiquant_scale` must be .1.": lambda: int8_matmul(scales=3),
    "cache_mode": lambda: scatter(cache_mode="PA_NZ"),
    "slot 8": lambda: scatter([0, 1, 8]),
    "`slot_mapping` must be .tokens": lambda: scatter([0, 1]),
    "`key` must be contiguous": lambda: scatter(key=random(3, 4, 8)[:, :2]),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_named_with_its_page(rule):
    with pytest.raises(RuntimeError, match=rf"{rule}.*See .*torch_npu-npu_\w+\.md"):
        BROKEN[rule]()
        torch.npu.synchronize()


def test_an_operator_that_is_not_simulated_says_so():
    with pytest.raises(RuntimeError, match="npu_fast_gelu is not simulated"):
        torch_npu.npu_fast_gelu(random(2, 8))
