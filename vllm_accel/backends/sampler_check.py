"""Checks a device's random sampling against the CPU. A biased sampler gives no other sign.

Import this after the platform has registered its kernels.
"""

import numpy as np
import torch
from vllm.triton_utils import tl, triton
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.sample.gumbel import tl_rand32

from vllm_accel.errors import AccelError

# Two of the Gumbel kernel's blocks, and more than the 1,024 that an older CANN allows top-k.
_VOCAB = 2048
_ROWS = 32
_DRAWS = 256
# A true uniform's distribution function strays further than this twice in 100,000 seeds.
_MAX_UNIFORM_GAP = 0.15


def check_sampler(device: torch.device) -> None:
    """Raise an `AccelError` that names each part of sampling that is wrong on `device`."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(_ROWS, _VOCAB, generator=generator, device="cpu", dtype=torch.float32)
    seeds = torch.randint(-(2**62), 2**62, (_ROWS,), generator=generator, device="cpu")
    faults = (
        _gumbel_fault(logits, seeds, device),
        _top_k_top_p_fault(logits[:4], device),
        _uniform_fault(seeds, device),
    )
    if any(faults):
        raise AccelError(
            f"Sampling is wrong on {device}: {'; '.join(filter(None, faults))}. Replies at a "
            "temperature above 0 would come from the wrong distribution. Install the versions "
            "that `vllm-accel doctor` expects, and report the fault if it remains."
        )


def _gumbel_fault(logits: torch.Tensor, seeds: torch.Tensor, device: torch.device) -> str:
    """The noise is a hash of seed, position and token, so each row has one right answer."""
    rows = torch.arange(_ROWS, device="cpu")
    positions = rows * 1009
    drawn = gumbel.gumbel_sample(
        logits.to(device),
        rows.int().to(device),
        logits.new_ones(_ROWS).to(device),
        seeds.to(device),
        positions.to(device),
        apply_temperature=False,
        is_drafting=False,
    )
    scores = logits.numpy() + gumbel_noise(seeds.numpy(), positions.numpy(), _VOCAB)
    # Rounding may decide between two tokens that nearly tie.
    is_best = scores >= scores.max(axis=1, keepdims=True) - 1e-3
    is_drawn = drawn.cpu().numpy()[:, None] == np.arange(_VOCAB)
    wrong = _ROWS - (is_best & is_drawn).sum()
    return f"{wrong} of {_ROWS} seeded draws differ from the CPU's" if wrong else ""


def gumbel_noise(seeds: np.ndarray, positions: np.ndarray, vocab_size: int) -> np.ndarray:
    """[rows, vocab_size]: what vLLM adds to the scaled logits before it takes the largest."""
    hashes = _murmur3(seeds[:, None], positions[:, None], np.arange(vocab_size))
    noise: np.ndarray = -np.log(-np.log1p(-(hashes + 0.5) / 2**32))
    return noise


def _murmur3(seeds: np.ndarray, positions: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """MurmurHash3 (x86, 32 bits) of four words, in the order that vLLM hashes them."""
    state = np.zeros(1, np.uint32)
    for word in (seeds, seeds >> 32, positions, tokens):
        key = word.astype(np.uint32) * np.uint32(0xCC9E2D51)
        state = state ^ ((key << 15) | (key >> 17)) * np.uint32(0x1B873593)
        state = ((state << 13) | (state >> 19)) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= 16  # the length in bytes
    for bits, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ (state >> bits)) * np.uint32(factor)
    return state


def _top_k_top_p_fault(logits: torch.Tensor, device: torch.device) -> str:
    k = logits.new_tensor([5, 1500, _VOCAB, _VOCAB], dtype=torch.int32)
    p = logits.new_tensor([1.0, 0.9, 0.5, 1.0])
    on_device = logits.to(device, copy=True), k.to(device, copy=True), p.to(device, copy=True)
    masked = topk_topp_sampler.apply_top_k_top_p(*on_device)
    expected = topk_topp_sampler.apply_top_k_top_p_pytorch(logits.clone(), k, p)
    # The total variation distance. Rounding may move the edge of top-p by a token.
    distance = (masked.cpu().softmax(1) - expected.softmax(1)).abs().sum(1).max() / 2
    return "" if distance < 0.01 else "top-k and top-p keep other tokens than on the CPU"


@triton.jit
def _uniform_kernel(draws_ptr: tl.tensor, seeds_ptr: tl.tensor) -> None:
    """One scalar draw a program, as the rejection sampler makes for each draft."""
    position = tl.program_id(0)
    tl.store(draws_ptr + position, tl_rand32(tl.load(seeds_ptr), position, includes_zero=False))


def _uniform_fault(seeds: torch.Tensor, device: torch.device) -> str:
    """Judged by distribution, because a Triton release may choose its own generator."""
    draws = torch.empty(_DRAWS, dtype=torch.float32, device=device)
    _uniform_kernel[(_DRAWS,)](draws, seeds.to(device))
    gap = np.abs(np.sort(draws.cpu().numpy()) - np.linspace(0, 1, _DRAWS)).max()
    return "" if gap < _MAX_UNIFORM_GAP else "the draws that accept drafts are not uniform"
