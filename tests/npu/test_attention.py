"""Eager attention and KV writes, beyond the batches that `selftest` checks."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch_npu

from vllm_accel.backends.npu.attention import NpuAttentionImpl, NpuMetadataBuilder
from vllm_accel.backends.npu.refusals import HEAD_SIZES
from vllm_accel.errors import AccelError
from vllm_accel.selftest.npu.paged import BLOCK, MAX_LEN, MAX_REQS, PagedLayer


@pytest.mark.parametrize("seed", range(12))
def test_random_batches_match_the_cpu(seed):
    rng = random.Random(seed)
    layer = PagedLayer(
        rng.choice(HEAD_SIZES),
        rng.choice([None, 1, 2, 128]),
        rng.choice([torch.float16, torch.bfloat16]),
        *rng.choice([(9, 3), (2, 2), (4, 1)]),
    )
    query_lens = rng.choices([1, 1, 2, 5, 33], k=rng.randint(1, MAX_REQS))
    seq_lens = [rng.randint(query_len, MAX_LEN) for query_len in query_lens]
    query = layer.queries(sum(query_lens))
    # As after a fused projection, where keys and values lie between the queries' rows.
    strided = torch.cat((query, query), dim=1).npu()[:, : layer.heads]
    output = torch.empty(query.shape, dtype=query.dtype, device="npu")
    layer.attend(strided, layer.metadata(query_lens, seq_lens), output)
    layer.check(output, query, query_lens, seq_lens)


@pytest.mark.parametrize("head_size", [64, 128])
def test_pad_requests_and_pad_tokens_give_zeros(head_size):
    layer = PagedLayer(head_size)
    query = layer.queries(8)
    output = layer.attend(query.npu(), layer.metadata([2, 3, 0, 0], [9, 3, 0, 0]))
    layer.check(output, query, [2, 3], [9, 3])
    assert output[5:].cpu().eq(0).all()


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_any_batch_takes_one_call(monkeypatch, head_size):
    made = []
    operator = SimpleNamespace(out=lambda *args, **kwargs: made.append(kwargs["input_layout"]))
    monkeypatch.setattr(torch_npu, "npu_fused_infer_attention_score", operator)
    layer = PagedLayer(head_size, window=4)
    layer.attend(layer.queries(19).npu(), layer.metadata([1, 1, 4, 4, 9], [9] * 5))
    assert made == ["TND"]


def new_builder(num_blocks, block_size=BLOCK, hybrid=False):
    spec = SimpleNamespace(block_size=BLOCK, num_kv_heads=8, head_size=128)
    config = SimpleNamespace(
        cache_config=SimpleNamespace(num_gpu_blocks=num_blocks, block_size=block_size),
        model_config=SimpleNamespace(is_hybrid=hybrid),
        speculative_config=None,
        compilation_config=SimpleNamespace(static_forward_context={}),
    )
    return NpuMetadataBuilder(spec, ["layer"], config, torch.device("npu"))


def test_eager_draft_steps_grow_by_one_up_to_the_limit():
    layer, builder = PagedLayer(), new_builder(20)
    metadata = layer.metadata([1, 1], [3, MAX_LEN - 1])
    query = layer.queries(2)
    for seq_lens in ([3, MAX_LEN - 1], [4, MAX_LEN], [5, MAX_LEN]):
        builder.update_draft_decode_metadata(metadata)
        layer.check(layer.attend(query.npu(), metadata), query, [1, 1], seq_lens)


@pytest.mark.parametrize(("most", "blocks"), [(16383, ()), (2047, (4 * BLOCK, True))])
def test_a_cache_beyond_32_bit_indices_is_refused(most, blocks):
    new_builder(most, *blocks)
    with pytest.raises(AccelError, match=f"--num-gpu-blocks-override {most}"):
        new_builder(most + 1, *blocks)


def test_a_soft_cap_is_refused():
    with pytest.raises(AccelError, match="soft cap"):
        NpuAttentionImpl(4, 128, 1.0, logits_soft_cap=30.0)


@pytest.mark.parametrize("whole_pages", [False, True])
def test_kv_writes_reach_their_slots_and_pads_write_nothing(whole_pages):
    layer = PagedLayer(64, whole_pages=whole_pages)
    slots = torch.tensor([BLOCK, -1, 3 * BLOCK - 1, 5 * BLOCK + 7, -1])
    fused = layer.random(len(slots) + 2, 2, layer.kv_heads, layer.head_size)
    key, value = fused.npu().unbind(1)

    layer.impl.do_kv_cache_update(None, key, value, layer.cache, slots.npu())

    expected = layer.cache_cpu.flatten(1, 2).clone()
    expected[:, slots[slots >= 0]] = fused[: len(slots)][slots >= 0].flatten(2).transpose(0, 1)
    written = layer.cache.transpose(0, 1).cpu().flatten(1, 2)
    assert torch.equal(written, expected)
