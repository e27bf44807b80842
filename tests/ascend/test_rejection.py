"""Our rejection sampler picks the very tokens that vLLM's picks, so its distribution is exact."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton.language as tl
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils as vllm_rejection

from vllm_accel.backends.npu.kernels import rejection
from vllm_accel.errors import AccelError

VOCAB, DEPTH, NUM_REQS = 70, 3, 24


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(rejection, "_BLOCK", 32)
    # Triton's interpreter has no libdevice.
    monkeypatch.setattr(vllm_rejection, "tldevice", SimpleNamespace(log1p=lambda x: tl.log(1 + x)))


def make_batch(device, with_draft_logits, draft_temperature_scale=1.0):
    """Ragged requests in shuffled slots: greedy and random, with masked tokens and lost drafts."""
    torch.manual_seed(1)
    slots = torch.randperm(NUM_REQS)
    lengths = torch.tensor([1, 2, 3] + [DEPTH + 1] * (NUM_REQS - 3))
    bounds = torch.cat([torch.zeros(1), lengths.cumsum(0)]).int()
    row_slots = slots.repeat_interleave(lengths)
    steps = torch.cat([torch.arange(n) for n in lengths])
    temperature = torch.tensor([0.0, 0.6, 1.0, 1.5]).repeat(NUM_REQS // 4)
    scale = temperature.masked_fill(temperature == 0, 1)[row_slots, None]

    # The drafter agrees with the target more often than not, but lacks its last two tokens.
    target = 3 * torch.randn(len(steps), VOCAB)
    draft = (target + 0.8 * torch.randn_like(target)).bfloat16()
    target[::9, :40] = float("-inf")
    target = torch.cat([target, torch.full((len(steps), 2), float("-inf"))], dim=1)
    target[::5, VOCAB:] = 6
    target /= scale
    drafts = draft.argmax(dim=1)
    cache = None
    if with_draft_logits:
        drawn = torch.multinomial((draft / scale / draft_temperature_scale).softmax(dim=1), 1)[:, 0]
        drafts = torch.where(temperature[row_slots] == 0, drafts, drawn)
        rows = torch.randperm(NUM_REQS)
        values = torch.zeros(NUM_REQS, DEPTH + 1, VOCAB, dtype=torch.bfloat16)
        values[rows[row_slots], steps] = draft
        cache = SimpleNamespace(values=values.to(device), row_mapping=rows.int().to(device))
    drafts[7::17] = -1

    positions = torch.randint(100_000, (NUM_REQS,))[row_slots] + steps
    seeds = torch.randint(-(2**62), 2**62, (NUM_REQS,))
    tensors = (drafts.roll(1).int(), bounds, positions, slots, row_slots, steps.int())
    tensors += (temperature, seeds)
    return target.to(device), cache, *(tensor.to(device) for tensor in tensors), DEPTH


def replies(sampled, counts):
    return [row[:count] for row, count in zip(sampled.tolist(), counts.tolist(), strict=True)]


@pytest.mark.parametrize("with_draft_logits", [False, True])
@pytest.mark.parametrize("method", ["standard", "synthetic", "block", "fly"])
def test_tokens_are_vllms(device, stock, method, with_draft_logits):
    options = {
        "standard": {},
        "synthetic": {"synthetic_conditional_rates": torch.tensor([0.8, 0.7, 0.6]).to(device)},
        "block": {"use_block_verification": True},
        "fly": {"fly_window_size": 1, "fly_entropy_threshold": 0.5},
    }[method]
    batch = make_batch(device, with_draft_logits)
    ours = replies(*vllm_rejection.rejection_sample(*batch, **options))
    with stock():
        assert ours == replies(*vllm_rejection.rejection_sample(*batch, **options))
    assert {len(reply) for reply in ours} == {1, 2, 3, 4}


@pytest.mark.parametrize("use_block_verification", [False, True])
def test_drafts_are_judged_at_their_own_temperature(device, stock, use_block_verification):
    batch = make_batch(device, with_draft_logits=True, draft_temperature_scale=0.3)

    def sample(**options):
        options["use_block_verification"] = use_block_verification
        return replies(*vllm_rejection.rejection_sample(*batch, **options))

    draft_temperature = 0.3 * batch[8]
    ours = sample(draft_temperature=draft_temperature)
    with stock():
        assert ours == sample(draft_temperature=draft_temperature)
    assert ours != sample(), "the drafts' temperature changed no token"
    assert any(token >= VOCAB for reply in ours for token in reply)


def test_block_verification_recovers_from_the_weighted_residual(device, monkeypatch):
    """The weight moves the distribution too little for a few tokens to show it."""
    draw = Mock(wraps=rejection.gumbel_sample)
    monkeypatch.setattr(rejection, "gumbel_sample", draw)
    batch = make_batch(device, with_draft_logits=True, draft_temperature_scale=0.8)
    _, counts = vllm_rejection.rejection_sample(
        *batch, use_block_verification=True, draft_temperature=0.8 * batch[8]
    )

    target, drafts, bounds, slots, temperature = (batch[i].cpu() for i in (0, 2, 3, 5, 8))
    draft_logits = batch[1].values.cpu().float()[batch[1].row_mapping.cpu()]
    weights = []
    for request, (slot, kept) in enumerate(zip(slots, counts.cpu() - 1, strict=True)):
        first, end = bounds[request : request + 2]
        if temperature[slot] == 0 or first + kept == end - 1 or drafts[first + kept + 1] < 0:
            continue
        p = target[first:end].softmax(dim=1)
        q = (draft_logits[slot] / (0.8 * temperature[slot])).softmax(dim=1)
        q = torch.nn.functional.pad(q, (0, 2))
        weight = 1.0
        for step, token in enumerate(drafts[first + 1 : first + 1 + kept]):
            weight = min(1.0, weight * float(p[step, token] / q[step, token]))
        residual = draw.call_args.args[0][request].cpu().exp()
        torch.testing.assert_close(residual, (weight * p[kept] - q[kept]).clamp(min=0))
        weights.append(weight)
    assert min(weights) < 1


def test_a_graph_replays_it_on_new_logits(device):
    target, *rest = make_batch(device, with_draft_logits=True)
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        outputs = vllm_rejection.rejection_sample(target, *rest)
    target.copy_(target.flip(0))
    graph.replay()
    assert replies(*outputs) == replies(*vllm_rejection.rejection_sample(target, *rest))


def test_a_row_of_nan_gives_a_real_token(device):
    """The fast path's pad rows hold such logits, and their tokens reach the embedding."""
    target, *rest = make_batch(device, with_draft_logits=False)
    target.fill_(float("nan"))
    for reply in replies(*vllm_rejection.rejection_sample(target, *rest)):
        assert all(0 <= token < target.shape[1] for token in reply)


@pytest.mark.parametrize("option", [{"use_fp64": True}, {"watermark_key": 1}])
def test_what_it_cannot_do_is_refused(device, option):
    with pytest.raises(AccelError, match="fp64 sampling and no watermarking"):
        vllm_rejection.rejection_sample(*make_batch(device, False), **option)
