"""The rules of latent attention's operators. `vllm-accel selftest` checks their results."""

import pytest
import torch
import torch_npu


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device="npu")


def paged(heads=2, kv_heads=1, size=512, rotary=64, **changes):
    cache = ones(2, kv_heads, 128, size)
    arguments = {
        "query_rope": ones(3, heads, rotary),
        "key_rope": ones(2, kv_heads, 128, rotary),
        "block_table": ones(1, 1, dtype=torch.int32),
        "block_size": 128,
        "num_query_heads": heads,
        "num_key_value_heads": kv_heads,
        "input_layout": "TND_NTD",
        "actual_seq_qlen": [3],
        "actual_seq_kvlen": [5],
    }
    attend = torch_npu.npu_fused_infer_attention_score_v2
    return attend(ones(3, heads, size), cache, cache, **arguments | changes)[0]


def write(width=576, slots=(0, 5), index=torch.int64, swapped=False):
    caches = [ones(1, 8, 1, 64), ones(1, 8, 1, 512)][:: -1 if swapped else 1]
    turn, slots = ones(2, 1, 1, 64), torch.tensor(slots, dtype=index).npu()
    return torch_npu.npu_kv_rmsnorm_rope_cache(
        ones(2, 1, 1, width), ones(512), turn, turn, slots, *caches, cache_mode="PA"
    )[0]


def test_the_output_of_tnd_ntd_has_its_heads_first():
    assert torch.equal(paged().cpu(), torch.ones(2, 3, 512, dtype=torch.bfloat16))


def test_a_write_returns_the_cache_that_it_changed():
    changed = write(slots=(-1, 5)).cpu().ne(1).flatten(2).any(2)
    assert changed.nonzero().tolist() == [[0, 5]]


BROKEN = {
    "a power of two": lambda: paged(heads=3),
    "one KV head": lambda: paged(kv_heads=2),
    "head size 512 or 128": lambda: paged(size=256),
    "`query_rope` must have": lambda: paged(rotary=32),
    "come together": lambda: paged(key_rope=None),
    "no log-sum-exp": lambda: paged(return_softmax_lse=True),
    "must be .B, 1, S, 576": lambda: write(width=512),
    "`index` must be torch.int64": lambda: write(index=torch.int32),
    "`k_cache` must be": lambda: write(swapped=True),
    "slot 8": lambda: write(slots=(0, 8)),
    "must be .B, N, S, 64": lambda: torch_npu.npu_interleave_rope(*ones(3, 1, 1, 1, 32)),
    "divide by 16": lambda: torch_npu.npu_transpose_batchmatmul(ones(1, 2, 8), ones(1, 8, 16)),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_named(rule):
    with pytest.raises(RuntimeError, match=rule):
        BROKEN[rule]().cpu()
