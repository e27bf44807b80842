"""Each kernel of the fused pass against fp32, and then the whole pass."""

import pytest
import torch

from vllm_accel.backends.cuda.fused.gate_up import gate_up
from vllm_accel.backends.cuda.fused.matmul import Normed
from vllm_accel.backends.cuda.fused.qkv import project_qkv
from vllm_accel.backends.cuda.fused.residual import add_matmul
from vllm_accel.backends.cuda.fused.tiles import Tile
from vllm_accel.selftest.cuda import models, reference
from vllm_accel.selftest.cuda.fused_pass import check_pass
from vllm_accel.selftest.cuda.models import ODD, make_batch, make_model
from vllm_accel.selftest.cuda.reference import assert_near, moved

BF16, FP16 = torch.bfloat16, torch.float16
WHOLE = {
    "lanes": Tile(8, 32, 128, 3, lanes=4),
    "narrow": Tile(16, 32, 128, 3),
    "wide": Tile(64, 64, 64, 3),
}
TILES = WHOLE | {"split": Tile(16, 64, 32, 3, splits=3)}


def unscaled(x, weight, eps, tile, parts):
    """What `add_matmul` leaves for the next kernel, with the squares in `parts` parts."""
    squares = torch.zeros(parts, tile.tokens)
    squares[:, : len(x)] = torch.rand(parts, len(x)).softmax(0) * x.float().square().sum(1)
    return Normed(x * weight, squares, eps)


def scaled(x):
    values, squares = x.values.cpu().float(), x.squares.cpu()
    if not len(squares):
        return values
    return values * (squares.sum(0)[: len(values), None] / values.shape[1] + x.eps).rsqrt()


@pytest.mark.parametrize("qk_norm", [False, True], ids=["plain", "qk norm"])
@pytest.mark.parametrize("tile", TILES.values(), ids=TILES)
def test_qkv_rotates_and_writes_only_its_slots(where, tile, qk_norm):
    sizes = ODD._replace(qk_norm=qk_norm, heads=3, kv_heads=2)
    model, (batch, _) = make_model(sizes, BF16), make_batch(sizes, BF16, [17, 0, 40], 2)
    layer, cache = model.layers[0], batch.caches[0]
    x = unscaled(batch.embeddings, layer.attention_norm, model.eps, tile, parts=5)
    inputs = moved((x, layer, cache, batch.positions, model.rotations), where)

    found = project_qkv(*inputs, tile)

    expected = reference.qkv(scaled(x), layer, cache, batch.positions, model.rotations, model.eps)
    assert_near(found, expected, BF16)
    written = inputs[2].kv_cache.cpu()
    torch.testing.assert_close(written, cache.kv_cache, rtol=0.01, atol=0.001, equal_nan=True)


@pytest.mark.parametrize("parts", [1, 150])
@pytest.mark.parametrize("tile", WHOLE.values(), ids=WHOLE)
def test_gate_up(where, tile, parts):
    model, (batch, _) = make_model(ODD, BF16), make_batch(ODD, BF16, [64], tile.tokens - 3)
    layer = model.layers[0]
    x = unscaled(batch.embeddings, layer.mlp_norm, model.eps, tile, parts)

    found = gate_up(*moved((x, layer.gate_up), where), tile)

    assert_near(found, reference.swiglu(scaled(x), layer.gate_up), BF16)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("tile", TILES.values(), ids=TILES)
def test_residual_and_norm(where, tile, dtype):
    model, (batch, _) = make_model(ODD, dtype), make_batch(ODD, dtype, [7], 7)
    layer, residual = model.layers[0], batch.embeddings
    # Real models hold such values, and this one times its weight is beyond fp16.
    residual[0, 0], layer.mlp_norm[0] = 30_000, 4
    x = torch.randn(7, ODD.intermediate).to(dtype)

    inputs = moved((residual, x, layer.down, layer.mlp_norm), where)
    total, normed = add_matmul(*inputs, model.eps, tile)

    expected = residual + reference.linear(x, layer.down)
    assert_near(total, expected, dtype)
    assert_near(scaled(normed), reference.rms_norm(expected, layer.mlp_norm, model.eps), dtype)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too large for the interpreter")
@pytest.mark.parametrize(("rows", "query_len"), [(1, 1), (3, 4), (1, 32), (8, 8), (8, 16)])
@pytest.mark.parametrize("sizes", [models.SMOLLM2_360M, models.QWEN3_8B], ids=["360m", "8b"])
def test_replays_repeat_bit_for_bit_at_real_sizes(where, sizes, rows, query_len):
    """Kernels overlap most inside a graph, so a read before its `gdc_wait` would show here."""
    lengths = [1500 // (row + 1) for row in range(rows)]
    fused, batch, first = check_pass(where, sizes, BF16, lengths, query_len, query_len == 32)
    embeddings, graph = batch.embeddings.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed, _ = fused(batch)

    for _ in range(20):
        batch.embeddings.normal_()  # so that a stale value is a wrong one
        graph.replay()
        batch.embeddings.copy_(embeddings)
        graph.replay()
        assert torch.equal(replayed, first)
