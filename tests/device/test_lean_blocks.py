"""The lean drafter's LM heads for blocks and for DeepSeek-style MTP, with no engine."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests.device.test_lean_parts import (  # noqa: F401
    VOCAB_SIZE,
    WIDTH,
    Drafter,
    error,
    heads,
    matmul,
    normal,
    some_tokens,
    where,
)

# ruff: noqa: F811
RANK = 128


@pytest.mark.parametrize(("rows", "ranks"), [(VOCAB_SIZE, 1), (VOCAB_SIZE, 2), (300, 1)])
def test_each_draft_of_a_chain_follows_from_the_last(where, matmul, heads, rows, ranks):
    """Half of each chosen token's logit comes from the hidden state, and half from the bias."""
    from vllm_accel.drafters.lean import block_kernels as kernels
    from vllm_accel.drafters.lean.greedy_head import GreedyHead
    from vllm_accel.drafters.lean.kernels import argmax_candidates

    weight, projection, tokens = (
        normal(where, rows, WIDTH),
        normal(where, rows, RANK),
        some_tokens(rows),
    )
    table = nn.Embedding(VOCAB_SIZE, RANK, _weight=normal(where, VOCAB_SIZE, RANK))
    markov = SimpleNamespace(markov_w1=table, markov_w2=SimpleNamespace(weight=projection))
    shards = [heads.Shard(Drafter(weight, tokens, r, ranks), VOCAB_SIZE) for r in range(ranks)]
    ours = [GreedyHead(shard, matmul, markov) for shard in shards]
    tokens = torch.arange(rows) if tokens is None else tokens
    hidden, anchors = normal(where, 6, WIDTH), torch.tensor([5, 900]).to(where)

    def shortfalls(previous, drafts):
        logits = hidden.cpu().float() @ weight.cpu().float().T
        logits += table.weight.cpu().float()[previous] @ projection.cpu().float().T
        chosen = logits.gather(1, torch.searchsorted(tokens, drafts)[:, None])[:, 0]
        return (logits.amax(1) - chosen) / logits.std()

    if ranks == 1:
        drafts = torch.full((2, 5), -1).to(where)
        ours[0].best_chain(hidden, anchors, drafts[:, :3])
        drafts = drafts.cpu()
        assert (drafts[:, 3:] == -1).all()
        previous = torch.cat([anchors.cpu()[:, None], drafts[:, :2]], 1).flatten()
        losses = shortfalls(previous, drafts[:, :3].flatten())
    else:  # One step, from the candidates of both ranks.
        previous, candidates = torch.arange(6), []
        embeds = table(previous.to(where))
        for head in ours:
            terms = zip(head._matmuls, head._weights(), (hidden, embeds), strict=True)
            terms = [kernels.Term(product(x), exact, x) for product, exact, x in terms]
            candidates.append(kernels.block_candidates(head._rows, head._tokens, *terms))
        losses = shortfalls(previous, argmax_candidates(torch.cat(candidates, 1)).cpu())
    assert losses.median() == 0 and losses.max() < 0.4, losses


def test_with_a_markov_head_of_rank_0_each_draft_is_its_own_best_token(where, matmul, heads):
    from vllm_accel.drafters.lean.greedy_head import GreedyHead
    from vllm_accel.worker.v2.spec_decode.block.speculator import AccelDSparkSpeculator

    empty = SimpleNamespace(markov_w1=nn.Embedding(VOCAB_SIZE, 0))
    speculator = SimpleNamespace(model=SimpleNamespace(model=SimpleNamespace(markov_head=empty)))
    weight, wanted = normal(where, VOCAB_SIZE, WIDTH), torch.tensor([[5, 900, 7], [64, 1, 333]])
    shard = heads.Shard(Drafter(weight), VOCAB_SIZE)
    head = GreedyHead(shard, matmul, AccelDSparkSpeculator._markov_head(speculator))
    drafts = torch.full((2, 5), -1).to(where)
    head.best_chain(weight[wanted.flatten().to(where)], drafts[:, 4], drafts[:, :3])
    assert drafts.tolist() == [[*row, -1, -1] for row in wanted.tolist()]


@pytest.mark.parametrize("applies_norm", [True, False])
def test_a_shared_heads_norm_is_applied_if_the_model_applies_it(where, matmul, heads, applies_norm):
    from vllm_accel.drafters.lean.greedy_head import GreedyHead

    drafter = Drafter(normal(where, 288, WIDTH) / 16)
    scale, plain = normal(where, WIDTH), drafter.compute_logits
    drafter.layer = nn.ModuleDict({"shared_head": nn.ModuleDict({"head": drafter.lm_head})})
    norm = drafter.layer.shared_head.norm = lambda x: x * scale
    del drafter.lm_head
    drafter.compute_logits = lambda x: plain(norm(x) if applies_norm else x)
    assert heads.unsupported_reason(drafter, WIDTH, 288, matmul) is None

    shard, hidden = heads.Shard(drafter, 288), normal(where, 8, WIDTH)
    expected = drafter.compute_logits(hidden)
    assert error(heads.SamplingHead(shard, matmul).logits(hidden), expected) < 0.15
    scores = GreedyHead(shard, matmul).block_bests(hidden)[:, ::2]
    assert error(scores.amax(1), expected.amax(1)) < 0.05


def test_torchs_own_input_projection_is_quantised_and_follows_its_weight(where, matmul):
    from vllm_accel.drafters.lean.layers import quantise_layers, refresh_layers

    drafter = nn.ModuleDict({name: nn.Linear(WIDTH, 128, False) for name in ("eh_proj", "other")})
    drafter.to(where, torch.bfloat16)
    assert quantise_layers(drafter, nn.Module(), matmul) == {"eh_proj": None}
    assert list(drafter.state_dict()) == ["eh_proj.weight", "other.weight"]
    x = normal(where, 3, WIDTH)
    expected = nn.functional.linear(x, drafter.eh_proj.weight.neg_())
    assert error(drafter.eh_proj(x), expected) > 1
    refresh_layers(drafter)
    assert error(drafter.eh_proj(x), expected) < 0.02
