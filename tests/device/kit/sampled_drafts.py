"""Judges drafts that are sampled. The replies alone would pass with any drafter that is exact."""

from collections import defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.device.kit import checks, conditions

# A draft that the target likes more than the drafter does is never rejected. Rounding aside.
SURE_RATIO = 1.5


def check_sampled_drafts(models, replies, temperature_scale):
    """Drafts follow the fp32 drafter, and are accepted as often as it and the target predict."""
    totals = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))  # excess, variance, draws
    faults = []
    for reply in replies:
        sampling = reply.ask.sampling
        rounds = [round_ for round_ in reply.rounds if round_.known < len(reply.sequence)]
        logits, hidden_states = models.forward(reply)
        drafted = models.drafter.draft_logits(reply.sequence, hidden_states, rounds)
        # vLLM gives the drafter a request's temperature, but not its top-k or top-p.
        temperature = reply.ask.temperature * temperature_scale
        drafted = (drafted / temperature).log_softmax(-1).clamp(min=-100)
        for round_, rows in zip(rounds, drafted, strict=True):
            for depth, (draft, row) in enumerate(zip(round_.drafts, rows, strict=False)):
                step, q = "later" if depth else "first", row.exp()
                mean = q @ row
                totals[f"{step} drafts"] += _draw(row[draft] - mean, q @ (row - mean) ** 2)
                if depth > round_.accepted or round_.known + depth >= len(reply.sequence):
                    continue  # it was never put to the test
                p = checks.distribution(logits[round_.known + depth - 1], sampling)
                chance, accepted = torch.minimum(p, q).sum(), depth < round_.accepted
                totals["acceptance"] += _draw(int(accepted) - chance, chance * (1 - chance))
                if p.all() and p[draft] > SURE_RATIO * q[draft] and not accepted:
                    faults.append(f"draft {depth} was sure, but rejected, in {round_.step}")
    z_scores = {
        f"{name}, {draws:.0f} draws": round(float(excess / variance**0.5), 1)
        for name, (excess, variance, draws) in totals.items()
    }
    if faults or max(map(abs, z_scores.values())) > checks.Z_LIMIT:
        raise AssertionError("\n".join([f"wrong sampled drafts: {z_scores}", *faults[:5]]))
    return z_scores


def _draw(excess, variance):
    return torch.tensor([excess, variance, 1])


@contextmanager
def blurred_drafter(host):
    """A fault to plant: drafts come from flatter logits, which verification is rightly told."""
    speculator = host.runner.speculator
    compute = speculator.compute_draft_logits
    with (
        conditions.eager_drafter(host),
        patch.object(speculator, "compute_draft_logits", lambda *args: 0.4 * compute(*args)),
    ):
        yield
