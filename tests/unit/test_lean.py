"""The lean drafter's rounding."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.backends import low_precision
from vllm_accel.backends.low_precision import round_weight


def restored(weight, bits, group):
    codes, scales = round_weight(weight, bits, group)
    assert -(1 << bits - 1) <= codes.min().item() <= codes.max().item() < 1 << bits - 1
    assert scales.dtype == weight.dtype
    return codes * scales.float().repeat_interleave(group, 1)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    bits=st.sampled_from([4, 8]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    size=st.sampled_from([0.01, 1, 300]),
)
def test_each_group_is_close_whatever_its_neighbours_size(seed, bits, dtype, size):
    sizes = size * torch.tensor([1, 30, 0, 1]).repeat_interleave(64)
    weight = (normal(5, 256, seed=seed) * sizes).to(dtype)
    error = (restored(weight, bits, 64) - weight).view(-1, 64).norm(dim=1)
    limit = 0.2 if bits == 4 else 0.015
    assert (error <= limit * weight.float().view(-1, 64).norm(dim=1)).all()


def test_the_clipping_search_pays(monkeypatch):
    weight = normal(64, 512).bfloat16()
    searched = (restored(weight, 4, 128) - weight).view(-1, 128).norm(dim=1)
    monkeypatch.setattr(low_precision, "_CLIPS", (1.0,))
    plain = (restored(weight, 4, 128) - weight).view(-1, 128).norm(dim=1)
    assert (searched <= plain + 1e-6).all() and searched.norm() < 0.96 * plain.norm()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_lone_peak_of_either_sign_is_exact(sign):
    weight = sign * torch.eye(128, dtype=torch.bfloat16)
    assert torch.equal(restored(weight, 4, 128), weight.float())


def test_chunks_change_nothing_and_the_weight_is_only_read(monkeypatch):
    weight = normal(7, 256)
    whole = restored(weight, 4, 64)
    monkeypatch.setattr(low_precision, "_CHUNK", 200)
    assert torch.equal(restored(weight, 4, 64), whole)
    assert torch.equal(weight, normal(7, 256))
