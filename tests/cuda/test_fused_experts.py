"""The fused pass's router and experts against fp32."""

import pytest
import torch

from vllm_accel.backends.cuda.fused.experts import apply_experts
from vllm_accel.backends.cuda.fused.matmul import Activations
from vllm_accel.backends.cuda.fused.routing import Choices, add_and_route
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.selftest.cuda import decoder
from vllm_accel.selftest.cuda.models import ODD_EXPERTS, make_model
from vllm_accel.selftest.cuda.reference import assert_near, moved

BF16 = torch.bfloat16


def routed(where, layer, residual, slots, **changes):
    splits = torch.randn(3, *residual.shape)
    inputs = residual, splits, layer.ffn_norm, layer.ffn._replace(**changes), slots
    total, x, choices = moved(add_and_route(*moved(inputs, where)), torch.device("cpu"))
    assert_near(total, residual + splits.sum(0), BF16)
    return decoder.rms_norm(total, layer.ffn_norm), x, choices


@pytest.mark.parametrize(
    ("fp8", "experts", "shared", "renormalize"),
    [(None, 11, False, False), ("block", 70, True, True), ("channel", 11, False, True)],
)
def test_each_token_gets_its_best_experts(where, fp8, experts, shared, renormalize):
    sizes = ODD_EXPERTS._replace(intermediate=16, fp8=fp8, experts=experts, hybrid=shared)
    layer = make_model(sizes, BF16).layers[0]
    block, residual = layer.ffn, (3 * torch.randn(10, sizes.hidden)).to(BF16)

    normed, x, choices = routed(where, layer, residual, torch.arange(10), renormalize=renormalize)

    assert_near(x.values, normed, BF16)
    if fp8:
        scales = x.rounded.scales.repeat_interleave(128 if fp8 == "block" else sizes.hidden, 1)
        found = x.rounded.values.float() * scales[:, : sizes.hidden]
        assert_near(found, decoder.rounded(normed, block.gate_up.fp8), BF16, roundings=1)
    logits, chosen = normed @ block.router.float().T, choices.experts[:, : sizes.top_k].long()
    assert all(len(set(row)) == sizes.top_k for row in chosen.tolist())
    # At a near tie either expert is right, so this compares their logits.
    best = logits.topk(sizes.top_k).values
    torch.testing.assert_close(logits.gather(1, chosen), best, atol=0.03, rtol=0)
    weights = best.softmax(1) if renormalize else logits.softmax(1).topk(sizes.top_k).values
    assert_near(choices.weights[:, : sizes.top_k], weights, BF16)
    if shared:
        assert (choices.experts[:, -1] == experts).all()
        assert_near(choices.weights[:, -1:], (normed @ block.shared.gate.float().T).sigmoid(), BF16)


def test_experts_with_negative_logits_are_ranked_too(where):
    layer = make_model(ODD_EXPERTS._replace(intermediate=16), BF16).layers[0]
    residual = (3 * torch.randn(4, ODD_EXPERTS.hidden)).to(BF16)

    normed, _, choices = routed(where, layer, residual, torch.arange(4), top_k=8)

    logits = normed @ layer.ffn.router.float().T
    best = logits.topk(8).values
    assert (best < 0).any()
    torch.testing.assert_close(logits.gather(1, choices.experts.long()), best, atol=0.03, rtol=0)


def test_padding_reads_no_expert_of_its_own_and_nan_picks_real_ones(where):
    layer = make_model(ODD_EXPERTS._replace(intermediate=16), BF16).layers[0]
    residual = torch.randn(4, ODD_EXPERTS.hidden).to(BF16)
    residual[1] = torch.nan
    splits, slots = torch.zeros(1, *residual.shape), torch.tensor([5, 6, -1, -1])

    inputs = moved((residual, splits, layer.ffn_norm, layer.ffn, slots), where)
    first, not_a_number, *padding = add_and_route(*inputs)[2].experts.tolist()

    assert padding == [first, first]
    assert len(set(not_a_number) & set(range(ODD_EXPERTS.experts))) == ODD_EXPERTS.top_k


CASES = {
    "a program for each choice": (None, 3, False, {}),
    "a program for each expert": (None, 7, False, {"up_first": True}),
    "interleaved, with a shared expert": (None, 2, True, {"run": 16, "up_first": True}),
    "fp8 blocks": ("block", 3, True, {}),
    "fp8 channels": ("channel", 7, False, {}),
    "static fp8": ("static", 2, False, {}),
    "more tokens than a tile takes": ("block", 19, True, {}),
    "the same in 16 bits": (None, 13, False, {}),
}


@pytest.mark.parametrize(("fp8", "tokens", "shared", "layout"), CASES.values(), ids=CASES)
def test_experts(where, fp8, tokens, shared, layout):
    sizes = ODD_EXPERTS._replace(fp8=fp8, hybrid=shared)
    block = make_model(sizes, BF16).layers[0].ffn._replace(**layout)
    x = torch.randn(tokens, sizes.hidden).to(BF16)
    # Among few experts, so that tokens share some, in any order.
    experts = torch.rand(tokens, 5).argsort(1)[:, : sizes.top_k] * 2
    weights = torch.rand(tokens, sizes.top_k)
    choices = Choices(experts.int(), weights)
    if shared:
        gates = (x.float() @ block.shared.gate.float().T).sigmoid()
        last = torch.full((tokens, 1), sizes.experts)
        choices = Choices(torch.cat([experts, last], 1).int(), torch.cat([weights, gates], 1))
    tile = Tile(8, 128, 128, 3)

    found = apply_experts(
        *moved((Activations(x), block, choices), where), tile._replace(step=256), tile
    )

    # The order of a sum can tip some of the SwiGLU's result to the next FP8 value.
    expected = decoder.apply_experts(x, block, experts, weights)
    assert_near(found.sum(0), expected, BF16, roundings=3 if fp8 else 2)
