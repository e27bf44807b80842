"""The fused top-p sampler draws the token that filtering and then drawing gives."""

import pytest
import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

from vllm_accel.backends.cuda import top_p as fused

# temperature, top_p, spread of the logits
REQUESTS = [(0.0, 1.0, 3), (0.7, 0.9, 3), (1.0, 0.5, 1), (1.3, 0.05, 1), (0.6, 1.0, 2)]


def nucleus_only(logits, top_p):
    ranked, order = logits.double().softmax(1).sort(dim=1, descending=True, stable=True)
    outside = (ranked.cumsum(1) - ranked >= top_p[:, None]) & (top_p[:, None] < 1)
    return logits.masked_fill(outside.scatter(1, order, outside), -torch.inf)


@pytest.mark.parametrize("scaled", [False, True])
def test_each_draw_is_that_of_the_filtered_logits(where, monkeypatch, scaled):
    vocab_size, rows = (50_001, 400) if where.type == "cuda" else (500, 25)
    if where.type == "cpu":
        monkeypatch.setattr(fused, "_BLOCK", 128)
        monkeypatch.setattr(fused, "_SCAN_BLOCK", 256)
    temperature, top_p, spread = torch.tensor(REQUESTS).T.contiguous()
    idx_mapping, positions = torch.arange(rows) % len(REQUESTS), torch.arange(rows)
    seeds, top_k = torch.randint(-(2**62), 2**62, (5,)), torch.full((5,), vocab_size).int()
    # Rounding to bf16 makes many logits equal, and a grammar rules some out.
    raw = (torch.randn(rows, vocab_size) * spread[idx_mapping, None]).bfloat16()
    raw[::3, 100:300] = -torch.inf
    divided = raw.float() / temperature.where(temperature > 0, 1)[idx_mapping, None]
    settings = [t.to(where) for t in (idx_mapping, positions, temperature, seeds, top_k, top_p)]

    drawn = fused.sample_top_p((divided if scaled else raw).to(where), *settings, scaled)

    def draw(logits):
        rest = (settings[0], settings[2], settings[3], settings[1], False, False)
        return gumbel_sample(logits.to(where), *rest).tolist()

    assert drawn.tolist() == draw(nucleus_only(divided, top_p[idx_mapping]))
    assert drawn.tolist() != draw(divided), "no draw needed the filter"


def test_a_pad_row_of_nan_gives_a_token(where):
    logits = torch.full((2, 300), torch.nan)
    ints = [torch.tensor(values) for values in ([-1, 0], [0, 0])]
    settings = [torch.tensor([value]) for value in (0.7, 1, 300, 0.5)]

    drawn = fused.sample_top_p(*(t.to(where) for t in (logits, *ints, *settings)), False)

    assert all(0 <= token < 300 for token in drawn.tolist())
