"""Each kernel of the fused pass against fp32, and then the whole pass."""

import pytest
import torch

from vllm_accel.backends.cuda.fused import delta_net
from vllm_accel.backends.cuda.fused.matmul import Activations, gate_up, matmul, split_matmul
from vllm_accel.backends.cuda.fused.qkv import project_qkv
from vllm_accel.backends.cuda.fused.residual import add_and_norm, add_matmul
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.selftest.cuda import decoder, models
from vllm_accel.selftest.cuda.fused_pass import check_pass
from vllm_accel.selftest.cuda.models import EPS, ODD, ODD_FP8, make_batch, make_model
from vllm_accel.selftest.cuda.reference import assert_near, moved

BF16, FP16 = torch.bfloat16, torch.float16
WHOLE = {
    "lanes": Tile(8, 32, 128, 3, lanes=4),
    "narrow": Tile(16, 32, 128, 3),
    "wide": Tile(64, 64, 64, 3),
}
TILES = WHOLE | {"split": Tile(16, 64, 32, 3, splits=3)}
FP8_TILE = Tile(8, 64, 128, 3)
FP8_KINDS = ["block", "channel", "tensor", "static"]


def unscaled(x, norm, tile, parts):
    """What `add_matmul` leaves for the next kernel, with the squares in `parts` parts."""
    squares = torch.zeros(parts, tile.tokens)
    squares[:, : len(x)] = torch.rand(parts, len(x)).softmax(0) * x.float().square().sum(1)
    return Activations(x * norm.weight, squares, EPS)


def scaled(x):
    values, squares = x.values.cpu().float(), x.squares.cpu()
    if not len(squares):
        return values
    return values * (squares.sum(0)[: len(values), None] / values.shape[1] + x.eps).rsqrt()


HEADS = {
    "plain": ODD,
    "qk norm": ODD._replace(qk_norm=True),
    "gated, partial M-RoPE": ODD._replace(qk_norm=True, hybrid=True),
    "fp8 cache": ODD._replace(fp8_cache=True),
}


@pytest.mark.parametrize(
    ("heads", "tile"),
    [*(("plain", tile) for tile in TILES), *zip(list(HEADS)[1:], list(TILES)[1:], strict=True)],
)
def test_qkv_rotates_and_writes_only_its_slots(where, heads, tile):
    sizes, tile = HEADS[heads]._replace(heads=3, kv_heads=2), TILES[tile]
    model, (batch, _) = make_model(sizes, BF16), make_batch(sizes, BF16, [17, 0, 40], 2)
    layer, cache = model.layers[0], batch.caches[0]
    x = unscaled(batch.embeddings, layer.mixer_norm, tile, parts=5)
    inputs = moved((x, layer.mixer, cache, batch.positions), where)

    query, gates = project_qkv(*inputs, tile)

    expected_query, expected_gates = decoder.qkv(scaled(x), layer.mixer, cache, batch.positions)
    assert_near(query, expected_query, BF16)
    if sizes.hybrid:
        assert_near(gates, expected_gates, BF16)
    written, expected = inputs[2].kv_cache.cpu().float(), cache.kv_cache.float()
    step = torch.finfo(cache.kv_cache.dtype).eps
    torch.testing.assert_close(written, expected, rtol=1.28 * step, atol=step / 8, equal_nan=True)


@pytest.mark.parametrize("parts", [1, 150])
@pytest.mark.parametrize("tile", WHOLE.values(), ids=WHOLE)
def test_gate_up(where, tile, parts):
    model, (batch, _) = make_model(ODD, BF16), make_batch(ODD, BF16, [64], tile.tokens - 3)
    layer = model.layers[0]
    x = unscaled(batch.embeddings, layer.ffn_norm, tile, parts)

    found = gate_up(*moved((x, layer.ffn.gate_up), where), tile)

    assert_near(found, decoder.swiglu(scaled(x), layer.ffn.gate_up), BF16)


@pytest.mark.parametrize(("tile", "dtype"), [*((t, BF16) for t in TILES), ("split", FP16)], ids=str)
def test_residual_and_norm(where, tile, dtype):
    model, (batch, _) = make_model(ODD, dtype), make_batch(ODD, dtype, [7], 7)
    layer, residual, tile = model.layers[0], batch.embeddings, TILES[tile]
    # Real models hold such values, and this one times its weight is beyond fp16.
    residual[0, 0], layer.ffn_norm.weight[0] = 30_000, 4
    x = Activations(torch.randn(7, ODD.intermediate).to(dtype))

    held_residual, *operands, norm = moved((residual, x, layer.ffn.down, layer.ffn_norm), where)
    if tile.splits == 1:
        total, normed = add_matmul(held_residual, *operands, norm, tile)
    else:
        total, normed = add_and_norm(held_residual, split_matmul(*operands, tile), norm)

    expected = residual + decoder.linear(x.values, layer.ffn.down)
    assert_near(total, expected, dtype)
    assert_near(scaled(normed), decoder.rms_norm(expected, layer.ffn_norm), dtype)


def uneven(tokens, width):
    """Rows and groups of unlike sizes, so that a wrong scale shows."""
    sizes = 10 ** torch.rand(tokens, 1) * (1 + torch.arange(width) // 128 * 3)
    return (0.1 * torch.randn(tokens, width) * sizes).to(BF16)


@pytest.mark.parametrize("kind", FP8_KINDS)
def test_fp8_matmuls_round_their_inputs_as_the_checkpoint_says(where, kind):
    mlp = make_model(ODD_FP8._replace(fp8=kind), BF16).layers[0].ffn
    x = uneven(5, ODD_FP8.hidden)
    inputs = moved((Activations(x), mlp.gate_up), where)

    expected = decoder.linear(x, mlp.gate_up)
    # Without the rounding, or with another, these would be off by twice what is allowed.
    assert_near(matmul(*inputs, FP8_TILE), expected, BF16, roundings=1)
    assert_near(split_matmul(*inputs, FP8_TILE._replace(splits=3)).sum(0), expected, BF16, 1)
    for step, lanes in (256, 1), (256, 2), (1024, 8):
        assert_near(matmul(*inputs, FP8_TILE._replace(step=step, lanes=lanes)), expected, BF16, 1)
    assert_near(gate_up(*inputs, FP8_TILE), decoder.swiglu(x, mlp.gate_up), BF16)


@pytest.mark.parametrize("kind", ["block", "channel", "static"])
def test_the_norm_rounds_for_the_next_matmul(where, kind):
    layer = make_model(ODD_FP8._replace(fp8=kind), BF16).layers[0]
    residual, splits = uneven(5, ODD_FP8.hidden), torch.randn(2, 5, ODD_FP8.hidden)
    linear = layer.ffn.gate_up

    _, x = add_and_norm(*moved((residual, splits, layer.ffn_norm, linear.fp8), where))
    found = matmul(x._replace(values=x.values * 0), moved(linear, where), FP8_TILE)

    normed = decoder.rms_norm(residual + splits.sum(0), layer.ffn_norm)
    assert_near(found, decoder.linear(normed, linear), BF16)


@pytest.mark.parametrize(("head_size", "fp8"), [(24, None), (128, "block")])
def test_a_delta_rule_step_updates_each_requests_states_and_no_others(where, head_size, fp8):
    sizes = ODD_FP8._replace(heads=4, head_size=head_size, fp8=fp8, hybrid=True)
    block = make_model(sizes, BF16, (None, None)).layers[1].mixer
    [state] = make_batch(sizes, BF16, [5, 0, 9, 7], 1)[0].states
    qkvz, ba = torch.randn(4, 12 * head_size).to(BF16), (3 * torch.randn(4, 8)).to(BF16)
    qkvz[1], ba[2, 5] = torch.nan, 100  # padding, and a step that would overflow an exponential
    inputs = moved((qkvz, ba, block.rule, state), where)

    found = delta_net.step(*inputs, 1, block.output.fp8)

    expected = decoder.delta_step(qkvz, ba, block.rule, state).nan_to_num()
    assert_near(found.values, expected, BF16)
    assert torch.equal(inputs[3].convolution.cpu(), state.convolution)
    assert_near(inputs[3].recurrent, state.recurrent, BF16, roundings=1)
    if fp8:
        values, scales = found.rounded
        assert_near(values.float() * scales.repeat_interleave(128, 1), expected, decoder.FP8, 1)


def test_a_ring_keeps_the_accepted_tokens_and_forgets_the_others(where):
    head_size, fp8 = (128, "block") if where.type == "cuda" else (20, None)
    sizes = ODD_FP8._replace(heads=4, head_size=head_size, fp8=fp8, hybrid=True, ring=True)
    block = make_model(sizes, BF16, (None, None)).layers[1].mixer
    [state] = make_batch(sizes, BF16, [5, 0, 9], 1)[0].states
    plain, (rule, state) = (
        decoder.without_ring(state, models.TAPS),
        moved((block.rule, state), where),
    )
    ring, blocks = state.ring, state.blocks.long()
    for query_len, kept in (4, 2), (1, 1), (6, 6), (3, 1):
        qkvz = torch.randn(3, query_len, 12 * head_size).to(BF16)
        ba = torch.randn(3, query_len, 8).to(BF16)
        qkvz[1] = torch.nan  # padding

        inputs = moved((qkvz.flatten(0, 1), ba.flatten(0, 1)), where)
        found = delta_net.step(*inputs, rule, state, query_len, block.output.fp8)

        # vLLM's commit.
        dropped = ring.counts[blocks] * (ring.counts[blocks] + query_len > ring.window)
        ring.oldest[blocks] = (ring.oldest[blocks] + dropped) % ring.decays.shape[2]
        ring.counts[blocks] += kept - dropped
        state.accepted.fill_(kept)
        ahead = plain
        for token in range(query_len):
            ahead = moved(ahead, "cpu") if token == kept else ahead
            expected = decoder.delta_step(qkvz[:, token], ba[:, token], block.rule, ahead)
            assert_near(found.values[token::query_len], expected.nan_to_num(), BF16)
        held = decoder.without_ring(moved(state, "cpu"), models.TAPS)
        assert torch.equal(held.convolution[1::2], plain.convolution[1::2])
        assert_near(held.recurrent[1::2], plain.recurrent[1::2], BF16, roundings=1)


REAL = {
    "360m": models.SMOLLM2_360M,
    "8b": models.QWEN3_8B,
    "8b fp8": models.LLAMA_8B._replace(fp8="tensor", fp8_cache=True),
    # Every token takes every expert, so that no near tie can part the two results.
    "30b fp8": models.QWEN3_30B_FP8._replace(experts=8),
    "35b fp8": models.QWEN3_5_35B_FP8._replace(experts=8),
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")
@pytest.mark.parametrize(("rows", "query_len"), [(1, 1), (3, 4), (1, 32), (8, 8), (8, 16)])
@pytest.mark.parametrize("sizes", REAL.values(), ids=REAL)
def test_replays_repeat_bit_for_bit_at_real_sizes(where, sizes, rows, query_len):
    """Kernels overlap most inside a graph, so a read before its `gdc_wait` would show here."""
    lengths = [1500 // (row + 1) for row in range(rows)]
    fused, batch, _ = check_pass(where, sizes, BF16, lengths, query_len, query_len == 32)
    embeddings, graph = batch.embeddings.clone(), torch.cuda.CUDAGraph()
    states = [(each, each.clone()) for state in batch.states for each in state[:2]]
    first, _ = fused(batch)
    with torch.cuda.graph(graph):
        for state, kept in states:
            state.copy_(kept)
        replayed, _ = fused(batch)

    for _ in range(20):
        batch.embeddings.normal_()  # so that a stale value is a wrong one
        graph.replay()
        batch.embeddings.copy_(embeddings)
        graph.replay()
        assert torch.equal(replayed, first)
