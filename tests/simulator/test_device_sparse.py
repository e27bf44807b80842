"""Sparse attention's two operators, on cases that can be worked out by hand."""

import pytest
import torch
import torch_npu

from vllm_accel.simulator.errors import SimulatorError


def ints(values):
    return torch.tensor(values, dtype=torch.int32).npu()


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def choose(heads=2, count=3, **changes):
    """Two queries, which see two and three keys. The keys are in block 1."""
    query, keys = zeros(2, heads, 128), zeros(2, 16, 1, 128)
    query[:, :2, 0], keys[1, :3, 0, 0] = torch.tensor([1, -1]), torch.tensor([1, -4, 3])
    weights = zeros(2, heads)
    weights[:, :2] = torch.tensor([1, 0.5])  # so the scores are 1, 2 and 3
    arguments = {
        "actual_seq_lengths_query": ints([2]),
        "actual_seq_lengths_key": ints([3]),
        "block_table": ints([[1]]),
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": count,
    }
    tensors = query.npu(), keys.npu(), weights.npu()
    return torch_npu.npu_lightning_indexer(*tensors, **arguments | changes)[0].cpu()


def attend(indices=(2, 0, -1), heads=1, **changes):
    """A query of zeros, so the result is the mean of the chosen latents, which are 1, 2 and 7."""
    latents = zeros(2, 16, 1, 512)
    latents[1, :3, 0, 0] = torch.tensor([1, 2, 7])
    arguments = {
        "block_table": ints([[1]]),
        "actual_seq_lengths_query": ints([1]),
        "actual_seq_lengths_kv": ints([3]),
        "query_rope": zeros(1, heads, 64).npu(),
        "key_rope": zeros(2, 16, 1, 64).npu(),
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "attention_mode": 2,
    }
    query, cache = zeros(1, heads, 512).npu(), latents.npu()
    return torch_npu.npu_sparse_flash_attention(
        query, cache, cache, ints([[indices]]), 1.0, **arguments | changes
    )[0].cpu()


def test_the_indexer_ranks_the_keys_that_a_query_sees():
    assert choose()[:, 0].tolist() == [[1, 0, -1], [2, 1, 0]]
    assert choose(count=1)[:, 0].tolist() == [[1], [2]]


def test_attention_reads_only_the_chosen_keys():
    assert attend()[0, 0, 0] == 4
    assert attend((1, 9, 0))[0, 0, 0] == 1.5


BROKEN = {
    "at most 64 heads": lambda: choose(heads=65),
    "from 1 to 2048": lambda: choose(count=2049),
    "must be torch.int32": lambda: choose(actual_seq_lengths_key=ints([3]).long()),
    "must add up to T": lambda: choose(actual_seq_lengths_query=ints([1])),
    "outside the cache": lambda: choose(block_table=ints([[2]])),
    "a power of two": lambda: attend(heads=3),
    "`attention_mode` must be 2": lambda: attend(attention_mode=0),
    "valid indices must come first": lambda: attend((-1, 0, 1)),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_named(rule):
    with pytest.raises((SimulatorError, RuntimeError), match=rule):
        BROKEN[rule]()
