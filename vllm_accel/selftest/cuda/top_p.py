"""Our sampler for top-p, which draws without sorting."""

import torch

from vllm_accel.backends.cuda.top_p import sample_top_p
from vllm_accel.selftest.compare import expect_distribution
from vllm_accel.selftest.registry import check


@check("requests with top_p, and silently", "leave top_p out of requests")
def distribution(device: torch.device) -> None:
    """Top-p keeps three tokens, in different blocks of the kernel, and cuts a long tail."""
    draws, vocab_size, temperature, kept = 1024, 5000, 0.7, [4999, 3, 2500]
    probabilities, expected = torch.full((vocab_size,), 0.3 / 4997), torch.zeros(vocab_size)
    probabilities[kept] = torch.tensor([0.4, 0.2, 0.1])
    expected[kept] = probabilities[kept] / 0.7
    logits = (probabilities.log() * temperature).repeat(draws, 1)
    rows = torch.arange(draws)
    settings = (
        torch.full((32,), temperature),
        torch.randint(-(2**62), 2**62, (32,)),
        torch.full((32,), vocab_size, dtype=torch.int32),
        torch.full((32,), 0.65),
    )
    temperatures, seeds, top_k, top_p = (x.to(device) for x in settings)
    batch = logits.to(device), (rows % 32).to(device), (rows // 32).to(device)
    expect_distribution(sample_top_p(*batch, temperatures, seeds, top_k, top_p, False), expected)
