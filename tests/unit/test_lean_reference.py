"""The device tests' judge of lean drafts, with an LM head that is as coarse as CUDA's."""

from types import SimpleNamespace

import torch

from tests.device.kit.lean import rounded, two_stage_scores

MARGIN = 0.08


def test_the_two_stage_pick_passes_and_the_exact_pick_may_not():
    seeded = torch.Generator().manual_seed(0)
    head, hidden = torch.randn(512, 256, generator=seeded), torch.randn(3000, 256, generator=seeded)
    head /= 16  # so that the logits have a standard deviation of 1
    exact, approx = hidden @ head.T, hidden @ rounded(head, SimpleNamespace(kind="cuda")).T
    blocks = torch.arange(512).view(4, 128)
    scores = two_stage_scores(exact, approx, blocks.tolist(), MARGIN)

    def shortfall(values, picks):
        return values.amax(1) - values.gather(1, picks[:, None])[:, 0]

    # The engine's own logits differ from the reference's by rounding.
    noise = 0.03 * (2 * torch.rand(exact.shape, generator=seeded) - 1)
    firsts = (approx + noise)[:, blocks].argmax(2) + blocks[:, 0]
    scored = torch.zeros_like(exact, dtype=torch.bool).scatter(1, firsts, True)
    picks = (exact + noise).masked_fill(~scored, -torch.inf).argmax(1)
    assert shortfall(scores, picks).max() <= MARGIN

    # Judged by exact logits alone, a right pick needs a far wider margin.
    assert shortfall(exact, picks).max() > 3 * MARGIN
    best, second = exact.topk(2).indices.T
    assert (shortfall(scores, best) > MARGIN).any()
    clear = shortfall(exact, second) > 0.3
    assert (shortfall(scores, second)[clear] > MARGIN).float().mean() > 0.95
