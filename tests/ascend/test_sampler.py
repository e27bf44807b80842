"""Sampling under Ascend's signed shifts: its distribution, its bits, and the start-up check."""

from contextlib import suppress

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.sample import gumbel

from tests.ascend.test_lowering import assert_all_lower, recording
from vllm_accel.backends import sampler_check
from vllm_accel.backends.base import current_backend
from vllm_accel.errors import AccelError

CHANCES = torch.tensor([0.7, 0.2, 0.1])
# A frequency's standard error is then under 0.004, so a bound of 0.012 sees a shift of 0.02.
DRAWS, BOUND = 1 << 14, 0.012


@triton.jit
def uniforms_kernel(results, seed, first_pos, POSITIONS: tl.constexpr):
    """[POSITIONS, 4]: the uniform behind each token's noise."""
    positions, tokens = tl.arange(0, POSITIONS)[:, None], tl.arange(0, 4)[None, :]
    uniforms = gumbel.murmur3_uniform32(seed, first_pos + positions, tokens)
    tl.store(results + positions * 4 + tokens, uniforms)


def uniforms(device, seed=-(2**40) - 3):
    results = torch.empty(DRAWS, 4, device=device)
    uniforms_kernel[(1,)](results, seed, 5, DRAWS)
    return results.cpu()


def shift_of(tokens):
    return (tokens.bincount(minlength=3) / len(tokens) - CHANCES).abs().max()


def test_the_noise_is_unbiased_and_vllms_own_hash_is_not(device, stock):
    def draw():
        return (CHANCES.log() - (-(-uniforms(device)[:, :3]).log1p()).log()).argmax(1)

    assert shift_of(draw()) < BOUND
    with stock(hash_too=True):
        assert shift_of(draw()) > 0.03


def test_the_bits_are_those_of_vllm_on_a_gpu(device, stock, monkeypatch):
    ours = uniforms(device)
    # The interpreter's recipes hold the builder's methods, so the change goes one level down.
    unsigned = InterpreterBuilder.create_lshr
    monkeypatch.setattr(type(interpreter_builder), "create_ashr", unsigned)
    with stock(hash_too=True):
        assert torch.equal(ours, uniforms(device))


@pytest.mark.extended
def test_the_whole_sampler_keeps_the_distribution(device):
    slots, positions = torch.zeros(DRAWS, dtype=torch.int32), torch.arange(DRAWS)
    logits = (0.7 * CHANCES.log()).repeat(DRAWS, 1)
    inputs = (logits, slots, torch.tensor([0.7]), torch.tensor([11]), positions)
    tokens = gumbel.gumbel_sample(*(x.to(device) for x in inputs), True, False)
    assert shift_of(tokens.cpu()) < BOUND


def test_the_start_up_check_passes_and_lowers(device):
    sampler_check.check_sampler(device)
    # No kernel runs, so the check judges whatever was left in its outputs' memory.
    with recording() as launches, suppress(AccelError):
        sampler_check.check_sampler(device)
    assert len(launches) == 3
    assert_all_lower(launches, load_masks=True)


def test_a_worker_refuses_to_start_with_the_biased_hash(device, stock):
    with stock(hash_too=True), pytest.raises(AccelError, match="of 32 seeded draws differ"):
        current_backend().set_up_worker(VllmConfig(), device)


def test_the_start_up_check_refuses_a_top_k_that_stops_at_1024(device, monkeypatch):
    from vllm_accel.backends.npu.kernels import masks

    lowest = masks._lowest_kept
    monkeypatch.setattr(masks, "_lowest_kept", lambda x, k, p: lowest(x, k.clamp(max=1024), p))
    with pytest.raises(AccelError, match="npu:0: top-k and top-p keep other tokens"):
        sampler_check.check_sampler(device)


def test_the_start_up_check_refuses_draws_from_half_the_range(device, monkeypatch):
    draw = sampler_check.tl_rand32
    monkeypatch.setattr(sampler_check, "tl_rand32", lambda *args, **kw: draw(*args, **kw) * 0.5)
    with pytest.raises(AccelError, match="npu:0: the draws that accept drafts are not uniform"):
        sampler_check.check_sampler(device)
