"""npu_fused_infer_attention_score against attention written out key by key, and its rules."""

import itertools

import pytest
import torch
import torch_npu

from vllm_accel.simulator.errors import SimulatorError

BLOCK, HEADS, KV_HEADS, SIZE = 128, 4, 2, 128
attend = torch_npu.npu_fused_infer_attention_score
get_max_workspace = torch_npu._npu_fused_infer_attention_score_get_max_workspace


def triangle():
    return torch.ones(2048, 2048, dtype=torch.int8).triu(1).npu()


class Batch:
    """Requests with shuffled pages, to be presented in any layout."""

    def __init__(self, queries=(3, 1, 2), keys=(130, 7, 2)):
        torch.manual_seed(0)
        self.queries, self.keys = list(queries), list(keys)
        self.query = torch.randn(len(queries), max(queries), HEADS, SIZE).half()
        self.cache = torch.randn(2, 2 * len(keys), BLOCK, KV_HEADS, SIZE).half()
        self.table = torch.randperm(2 * len(keys)).view(-1, 2).int()

    def arguments(self, layout="TND", **changes):
        query, lengths, cache = self.query, self.queries, self.cache.flatten(3)
        if layout == "TND":
            query = torch.cat([rows[:n] for rows, n in zip(query, lengths, strict=True)])
            lengths = list(itertools.accumulate(lengths))
        elif layout == "BNSD":
            query, cache = query.transpose(1, 2), self.cache.transpose(2, 3)
        elif layout == "BSH":
            query = query.flatten(2)
        return {
            "query": query.contiguous().npu(),
            "key": cache[0].contiguous().npu(),
            "value": cache[1].contiguous().npu(),
            "block_table": self.table.npu(),
            "block_size": BLOCK,
            "actual_seq_lengths": lengths,
            "actual_seq_lengths_kv": self.keys,
            "input_layout": layout,
            "num_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "scale": 0.1,
        } | changes

    def check(self, layout, sees, **changes):
        """`sees(request, query, position of that query, key)` says what the mask should allow."""
        output = attend(**self.arguments(layout, **changes))[0].cpu().float()
        if layout == "TND":
            output = output.split(self.queries)
        else:
            output = (output.transpose(1, 2) if layout == "BNSD" else output).reshape_as(self.query)
        for request, (queries, keys) in enumerate(zip(self.queries, self.keys, strict=True)):
            kv = self.cache[:, self.table[request]].flatten(1, 2).float()
            for row, head in itertools.product(range(queries), range(HEADS)):
                seen = [k for k in range(keys) if sees(request, row, keys - queries + row, k)]
                key, value = kv[:, seen, head // (HEADS // KV_HEADS)]
                weights = (key @ self.query[request, row, head].float() * 0.1).softmax(0)
                got = output[request][row, head]
                torch.testing.assert_close(got, weights @ value, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("layout", ["TND", "BSND", "BNSD", "BSH"])
def test_each_layout_is_unmasked_causal_or_windowed(layout):
    batch, mask = Batch(), triangle()
    batch.check(layout, lambda *_: True)
    batch.check(layout, lambda r, row, at, key: key <= row, sparse_mode=2, atten_mask=mask)
    batch.check(layout, lambda r, row, at, key: key <= at, sparse_mode=3, atten_mask=mask)
    window = {"sparse_mode": 4, "atten_mask": mask, "pre_tokens": 4, "next_tokens": 0}
    batch.check(layout, lambda r, row, at, key: at - 4 <= key <= at, **window)


def test_a_full_mask_is_read_from_the_device():
    batch = Batch()
    mask = torch.rand(3, 1, 3, 2 * BLOCK) < 0.5
    hidden = mask.tolist()

    def allowed(request, row, _, key):
        return not hidden[request][0][row][key]

    band = {"atten_mask": mask.npu(), "pre_tokens": 1, "next_tokens": 3}
    batch.check("BSND", allowed, sparse_mode=1, **band)
    batch.check("BSND", lambda *a: allowed(*a) and -1 <= a[3] - a[1] <= 3, sparse_mode=0, **band)


def test_one_query_a_request_ignores_the_window_outside_tnd():
    batch = Batch(queries=(1, 1, 1))
    window = {"sparse_mode": 4, "atten_mask": triangle(), "pre_tokens": 1, "next_tokens": 0}
    batch.check("BSND", lambda *_: True, **window)
    batch.check("TND", lambda r, row, at, key: key >= at - 1, **window)


def test_keys_need_not_be_paged():
    batch = Batch()
    key, value = (cache[batch.table].flatten(1, 2).npu() for cache in batch.cache)
    batch.check("BSND", lambda *_: True, key=key, value=value, block_table=None, block_size=0)


def test_the_workspace_must_suit_the_batch_and_is_written_to():
    arguments = Batch().arguments()
    out = [torch.empty_like(arguments["query"]), torch.empty(1, device="npu")]
    short = get_max_workspace(**Batch(queries=(1, 1, 1)).arguments())
    with pytest.raises(SimulatorError, match="workspace"):
        attend.out(**arguments, workspace=short, out=out)
    longest = get_max_workspace(**arguments | {"actual_seq_lengths_kv": [256] * 3}).zero_()
    attend.out(**arguments, workspace=longest, out=out)
    assert torch.equal(out[0], attend(**arguments)[0])
    assert longest.any()


def each(change, *names):
    return lambda a: {name: change(a[name]) for name in names or ("query", "key", "value")}


BROKEN = [
    ("TND", each(torch.Tensor.float), "`query` must be torch.float16 or"),
    ("TND", each(torch.Tensor.bfloat16, "key"), "`key` must be torch.float16"),
    ("TND", each(lambda t: t.repeat(1, 1, 2)[..., :SIZE], "query"), "must be contiguous"),
    ("TND", each(lambda t: t.repeat(1, 1, 4)), "TND takes head sizes up to 256"),
    ("TND", each(torch.Tensor.cpu, "block_table"), "must be on the NPU"),
    ("TND", each(torch.Tensor.long, "block_table"), "must be torch.int32"),
    ("TND", each(lambda t: t[:2], "block_table"), "a row for each of the 3"),
    ("TND", each(lambda t: t + 6, "block_table"), "outside the cache"),
    ("TND", lambda a: {"actual_seq_lengths": [3, 4, 5]}, "must end at T = 6"),
    ("TND", lambda a: {"actual_seq_lengths": [0, 3, 4, 6]}, "cover every request"),
    ("TND", lambda a: {"actual_seq_lengths": [4, 3, 6]}, "nor their sums decrease"),
    ("TND", lambda a: {"actual_seq_lengths_kv": None}, "needs `actual_seq_lengths_kv`"),
    ("TND", lambda a: {"actual_seq_lengths_kv": [257, 1, 2]}, "too narrow"),
    ("TND", lambda a: {"block_size": 7}, "multiple of 16"),
    ("TND", lambda a: {"block_size": 64}, "each block of the cache"),
    ("TND", lambda a: {"num_heads": 2}, "`num_heads` must match"),
    ("TND", lambda a: {"num_key_value_heads": 3}, "1 to 64 times"),
    ("TND", lambda a: {"sparse_mode": 3}, "needs a mask"),
    ("TND", lambda a: {"sparse_mode": 6}, "from 0 to 4"),
    ("TND", lambda a: {"sparse_mode": 3, "atten_mask": triangle()[:8]}, "2048 by 2048"),
    ("TND", lambda a: {"sparse_mode": 3, "atten_mask": 1 - triangle()}, "above its diagonal"),
    ("BSND", lambda a: {"block_size": 64}, "multiple of 128"),
    ("BSND", lambda a: {"actual_seq_lengths": [3, 4, 6]}, "exceeds S = 3"),
    ("BSND", lambda a: {"actual_seq_lengths_kv": [5, 5]}, "cover all 3"),
    ("BSND", lambda a: {"atten_mask": torch.ones(3, 130).bool().npu()}, "at least 256 columns"),
    ("BSND", each(lambda t: t.view(6, 2, BLOCK, SIZE), "key", "value"), "each block of the cache"),
]


@pytest.mark.parametrize(("layout", "change", "rule"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_rule_is_named_with_its_page(layout, change, rule):
    arguments = Batch().arguments(layout)
    with pytest.raises(RuntimeError, match=f"{rule}.*torch_npu-npu_fused_infer_attention_score.md"):
        attend(**arguments | change(arguments))[0].cpu()


def test_an_argument_that_is_not_simulated_is_not_ignored():
    with pytest.raises(SimulatorError, match="`antiquant_mode` is not simulated"):
        attend(**Batch().arguments(antiquant_mode=1))
