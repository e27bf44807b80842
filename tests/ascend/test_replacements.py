"""The smaller replacements, called through vLLM, against its own kernels or plain torch."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from vllm import SamplingParams
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.metrics.logits import get_num_nans
from vllm.v1.worker.gpu.sample import logit_bias, logprob, thinking_budget
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors
from vllm.v1.worker.gpu.structured_outputs import StructuredOutputsWorker

from vllm_accel.backends.npu.kernels import masks

NEVER = float("-inf")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def ints(device):
    return lambda values: torch.tensor(values, dtype=torch.int32).to(device)


def survivors(row, k, p):
    """The fewest of the k likeliest tokens that hold a share p of their probability."""
    values, tokens = row.double().topk(k)
    before = values.softmax(0).cumsum(0) - values.softmax(0)
    return sorted(tokens[before < p].tolist())


@pytest.mark.parametrize(("use_k", "use_p"), [(True, True), (True, False), (False, True)])
def test_top_k_top_p_in_a_graph(device, monkeypatch, use_k, use_p):
    vocab = 3000
    monkeypatch.setattr(masks, "_MAX_SORTED_LOGITS", 2 * vocab)
    ks = [1, 50, 2000, vocab, vocab] if use_k else [vocab] * 5
    ps = [0.9, 0.5, 1.0, 0.01, 1.0] if use_p else [1.0] * 5
    k = torch.tensor(ks, dtype=torch.int32).to(device) if use_k else None
    p = torch.tensor(ps).to(device) if use_p else None
    logits, graph = torch.zeros(5, vocab, device=device), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = apply_top_k_top_p(logits, k, p)

    source = 2 * torch.randn(5, vocab)
    logits.copy_(source)
    graph.replay()
    for row, filtered, row_k, row_p in zip(source, result.cpu(), ks, ps, strict=True):
        kept = survivors(row, row_k, row_p)
        assert filtered.isfinite().nonzero().flatten().tolist() == kept
        assert torch.equal(filtered[kept], row[kept])


@pytest.mark.parametrize("restores", [False, True])
def test_biases_and_token_lists_match_vllm(device, ints, stock, restores):
    # Slots: nothing but stale lists; allowed; biased; too soon to stop; all three; only stops left.
    lists = ints([[7, 3, 9, 1]] * 6)
    arguments = (
        ints([0, 1, 2, 3, 3, 4, 5]),
        ints([0, 0, 0, 3, 4, 0, 0]).long(),
        *(ints([0, 2, 0, 0, 4, 1]), lists),
        *(ints([0, 0, 3, 0, 2, 0]), lists, torch.randn(6, 4).to(device)),
        *(ints([5] * 6), ints([0, 0, 0, 2, 1, 2]), ints([1] * 6), lists),
        restores,
    )
    source = torch.randn(7, 40)
    ours, theirs = source.to(device), source.to(device)
    logit_bias.apply_logit_bias(ours, *arguments)
    with stock():
        logit_bias.apply_logit_bias(theirs, *arguments)
    assert torch.equal(ours.cpu(), theirs.cpu())
    assert ours.cpu().isfinite().sum(1).tolist() == [40, 2, 40, 38, 40, 3, int(restores)]


def test_a_grammar_masks_only_its_own_rows(device, ints):
    # Two blocks and a part of a word. "b" has one row, so its second mask must not reach "c".
    vocab = 4096 + 45
    batch = SimpleNamespace(req_ids=["a", "b", "c"], cu_num_logits=ints([0, 2, 3, 5]))
    worker = StructuredOutputsWorker(vocab, mask_stride=2)
    words = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 130), dtype=np.int32)
    source = torch.randn(5, vocab).bfloat16()
    logits = source.to(device, copy=True)
    worker.apply_grammar_bitmask(logits, batch, ["b", "a"], words)

    bits = np.unpackbits(words.view(np.uint8), axis=1, count=vocab, bitorder="little")
    for row, mask in ((2, 0), (0, 2), (1, 3)):
        source[row, torch.from_numpy(bits[mask] == 0)] = NEVER
    assert torch.equal(logits.cpu(), source)


def test_nans_are_counted(device):
    logits = torch.randn(3, 100)
    logits[0, 5:9] = logits[2, -1] = float("nan")
    assert get_num_nans(logits.to(device)).tolist() == [4, 0, 1]


@pytest.mark.parametrize("num_logprobs", [0, 2, 300])
def test_named_logprobs_are_vllms(device, stock, num_logprobs):
    state = logprob.LogprobTokenIdsState(3, device)
    for slot, ids in enumerate(([7, 8, 9], None, [4])):
        state.add_request(slot, SamplingParams(logprob_token_ids=ids))
    state.apply_staged_writes()
    logits = torch.randn(4, 400).to(device)
    sampled, slots = torch.tensor([[3, 1, 4, 1], [2, 1, 1, 0]]).to(device)

    def scores():
        result = logprob.compute_topk_scores(logits, num_logprobs, sampled, None, state, slots, 3)
        return result.logprob_token_ids.tolist(), result.logprobs.tolist()

    ours = scores()
    with stock():
        assert ours == scores()


@pytest.mark.parametrize("max_num_kept", [3, 61])  # By bits, and by ids.
def test_the_sampling_mask_lists_the_finite_logits(device, ints, max_num_kept):
    logits = torch.randn(5, 61).masked_fill(torch.rand(5, 61) < 0.6, NEVER)
    counts = [2, 0, 1]
    mask = SamplingMaskTensors.from_logits(
        logits.to(device), ints([0, 3, 4, 5]), ints(counts), max_num_kept, rows_per_request=3
    )
    token_ids, offsets, _ = mask.tolists(np.array(counts))
    expected = [logits[row].isfinite().nonzero().flatten().tolist() for row in (0, 1, 4)]
    assert [ids.tolist() for ids in np.split(token_ids, offsets[1:-1])] == expected


def test_thinking_budgets_are_vllms(device, stock, ints, monkeypatch):
    monkeypatch.setattr(thinking_budget, "_COLD_SCAN_BLOCK", 8)
    num_reqs, rows = 6, 3
    # With three kinds of token, markers are frequent and often straddle blocks and steps.
    history = ints(torch.randint(3, (num_reqs, 40)).tolist())
    inputs = ints(torch.randint(3, (num_reqs * rows,)).tolist())
    slots = torch.randperm(num_reqs)
    markers = ints([0, 1]), ints([2, 2, 1]), ints([3, 2, 2, 1])

    def forced_tokens():
        caches = ints([-1] * num_reqs), ints([-1] * num_reqs), ints([0] * num_reqs)
        seen = []
        for length in (1, 19, 21, 22, 37, 9):  # The last is a rewind.
            logits = torch.zeros(num_reqs * rows, 4, device=device)
            thinking_budget.apply_thinking_budget(
                *(logits, slots.to(device), slots.repeat_interleave(rows).to(device)),
                *(ints([0, 1, 2, 3, 1, -1]), history, ints([length] * num_reqs)),
                *(inputs, ints(list(range(rows)) * num_reqs), *caches, *markers),
            )
            seen.append(logits.cpu().nonzero().tolist())
        return seen

    ours = forced_tokens()
    with stock():
        assert ours == forced_tokens()
    assert any(ours)
