"""The distribution of sampled tokens, with and without drafts."""

import torch
from torch import Tensor
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

from vllm_accel.backends.sampler_check import check_sampler
from vllm_accel.selftest.compare import (
    case,
    expect,
    expect_distribution,
    expect_equal,
    ints,
    stand_in,
)
from vllm_accel.selftest.registry import check

_GREEDY = "send requests with temperature 0"
_NO_DRAFTS = """pass --speculative-config '{"method": "none"}'"""
_VOCAB = 49_152


def _seeds(count: int, device: torch.device) -> Tensor:
    return torch.randint(-(2**62), 2**62, (count,)).to(device)


@check("every request")
def greedy(device: torch.device) -> None:
    logits, rows = torch.randn(3, _VOCAB + 5), torch.arange(3, device=device)
    logits[0, -1] = logits[1, 0] = 9
    settings = rows, torch.zeros(3, device=device), _seeds(3, device), rows
    tokens = gumbel.gumbel_sample(
        logits.to(device), *settings, apply_temperature=True, is_drafting=False
    )
    expect_equal(tokens, logits.argmax(1))


@check("every request with a temperature above 0; an NPU engine refuses to start")
def seeded_draws(device: torch.device) -> None:
    check_sampler(device)


@check("every request with a temperature above 0, and silently", _GREEDY)
def distribution(device: torch.device) -> None:
    draws, temperature = 2048, 0.7
    probabilities = torch.tensor([0.7, 0, 0.2, 0.1])
    logits = (probabilities.log() * temperature).repeat(draws, 1).to(device)
    rows = torch.arange(draws)
    tokens = gumbel.gumbel_sample(
        logits,
        (rows % 32).to(device),
        torch.full((32,), temperature, device=device),
        _seeds(32, device),
        (rows // 32).to(device),
        apply_temperature=True,
        is_drafting=False,
    )
    expect_distribution(tokens, probabilities)


def _verify(
    target: Tensor,  # [num_reqs, depth + 1, vocab_size] on the device, after temperature
    drafts: Tensor,  # [num_reqs, depth]
    temperature: float,
    draft_logits: Tensor | None = None,  # [num_reqs, depth, vocab_size]
    block: bool = False,
) -> list[list[int]]:
    """The tokens that each request gets."""
    (num_reqs, rows, _), device = target.shape, target.device
    requests, steps = torch.arange(num_reqs), torch.arange(rows).repeat(num_reqs)
    cache = None
    if draft_logits is not None:
        cache = stand_in(values=draft_logits.to(device), row_mapping=requests.int().to(device))
    sampled, counts = rejection_sampler_utils.rejection_sample(
        target.flatten(0, 1),
        cache,
        torch.nn.functional.pad(drafts, (1, 0)).flatten().int().to(device),
        ints(range(0, (num_reqs + 1) * rows, rows), device),
        (steps + 100).to(device),
        requests.to(device),
        requests.repeat_interleave(rows).to(device),
        steps.int().to(device),
        torch.full((num_reqs,), temperature, device=device),
        _seeds(num_reqs, device),
        rows - 1,
        use_block_verification=block,
    )
    return [row[:count] for row, count in zip(sampled.tolist(), counts.tolist(), strict=True)]


@check("speculative decoding", _NO_DRAFTS)
def greedy_verification(device: torch.device) -> None:
    """Request r has its first wrong draft at step r, and the last has none."""
    target = torch.randn(4, 4, 9000)
    best = target.argmax(2)
    drafts = (best[:, :3] + torch.eye(4, 3).long()) % 9000
    expected = [row[: request + 1] for request, row in enumerate(best.tolist())]
    for block in (False, True):
        with case(f"block verification: {block}"):
            actual = _verify(target.to(device), drafts, 0.0, block=block)
            expect(actual == expected, f"The tokens are {actual}, and not {expected}.")


@check("sampled requests under speculative decoding, and silently", _NO_DRAFTS)
def distribution_with_drafts(device: torch.device) -> None:
    """The drafter prefers what the target does not, so a wrong ratio or residual shows."""
    draws = 160
    p, q = torch.tensor([0.6, 0, 0.3, 0.1]), torch.tensor([0.1, 0.2, 0.1, 0.6])
    target = p.log().repeat(draws, 2, 1).to(device)
    sampled_drafts = torch.multinomial(q, draws, replacement=True)[:, None]
    for label, drafts, logits in (
        ("greedy drafts", torch.full((draws, 1), 2), None),
        ("sampled drafts", sampled_drafts, q.log().repeat(draws, 1, 1)),
    ):
        with case(label):
            replies = _verify(target, drafts, 1.0, logits)
            expect_distribution(torch.tensor([reply[0] for reply in replies]), p)
            accepted = float(p[2] if logits is None else torch.minimum(p, q).sum())
            lengths = torch.tensor([len(reply) for reply in replies])
            with case("the number of tokens in a reply"):
                expect_distribution(lengths, torch.tensor([0, 1 - accepted, accepted]))
