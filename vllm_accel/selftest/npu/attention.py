"""Attention and KV writes, outside graphs and in them."""

from itertools import product

import torch

from vllm_accel.backends.base import current_backend
from vllm_accel.backends.npu.cache_limit import MAX_ELEMENTS
from vllm_accel.backends.npu.refusals import HEAD_SIZES
from vllm_accel.selftest.compare import DTYPES, case, expect_close, expect_equal, normal, stand_in
from vllm_accel.selftest.npu.paged import BLOCK, MAX_LEN, AttentionGraph, PagedLayer
from vllm_accel.selftest.registry import Skipped, check

# Query lengths and sequence lengths.
_BATCHES = {
    "decode": ([1, 1, 1, 1], [1, 128, 129, MAX_LEN]),
    "verify": ([4, 4, 4], [4, 130, 7]),
    "17 tokens to verify": ([17, 17], [17, 140]),
    "prompts": ([5, 131], [5, 131]),
    "chunks after a prefix": ([3, 70], [131, 326]),
    "mixed": ([1, 1, 4, 4, 1, 40], [9, 200, 4, 257, 2, 168]),
}
_NO_FULL_GRAPHS = """pass --compilation-config '{"cudagraph_mode": "PIECEWISE"}'"""


def _check_batches(layer: PagedLayer) -> None:
    for name, batch in _BATCHES.items():
        with case(f"{name}, {layer.dtype}, head size {layer.head_size}, window {layer.window}"):
            layer.check_batch(*batch)


def _check_writes(layer: PagedLayer, device: torch.device) -> None:
    """Pad tokens have slot -1. They may write to the null block, and nowhere else."""
    slots = torch.tensor([BLOCK, -1, 3 * BLOCK - 1, 5 * BLOCK + 7, -1])
    fused = layer.random(len(slots) + 2, 2, layer.kv_heads, layer.head_size)
    key, value = fused.to(device).unbind(1)
    layer.impl.do_kv_cache_update(stand_in(), key, value, layer.cache, slots.to(device))
    expected = layer.cache_cpu.flatten(1, 2).clone()
    expected[:, slots[slots >= 0]] = fused[: len(slots)][slots >= 0].flatten(2).transpose(0, 1)
    expect_equal(layer.cache.transpose(0, 1).cpu().flatten(1, 2)[:, BLOCK:], expected[:, BLOCK:])


@check("every model")
def causal(device: torch.device) -> None:
    for head_size, dtype in product(HEAD_SIZES, DTYPES):
        _check_batches(PagedLayer(head_size, dtype=dtype))
    _check_batches(PagedLayer(64, heads=9, kv_heads=3))


@check("models with a sliding window", "set --max-model-len no larger than the window")
def sliding_window(device: torch.device) -> None:
    for head_size, window in product(HEAD_SIZES, (6, 150)):
        _check_batches(PagedLayer(head_size, window))


@check("DFlash and DSpark drafters", "use another drafter")
def two_way_blocks(device: torch.device) -> None:
    for head_size, block in product(HEAD_SIZES, (1, 8, 16)):
        layer = PagedLayer(head_size)
        layer.mask = None
        with case(f"blocks of {block}, head size {head_size}"):
            layer.check_batch([block] * 3, [block, 130, MAX_LEN])


@check("every model")
def cache_writes(device: torch.device) -> None:
    for head_size, dtype in product(HEAD_SIZES, DTYPES):
        with case(f"{dtype}, head size {head_size}"):
            _check_writes(PagedLayer(head_size, dtype=dtype), device)


@check("hybrid models such as Qwen3.5, whose key and value tensors overlap in memory")
def interleaved_cache(device: torch.device) -> None:
    layer = PagedLayer(256, whole_pages=True)
    _check_batches(layer)
    with case("writes"):
        _check_writes(layer, device)


@check("prefix caching", "pass --no-enable-prefix-caching")
def shared_blocks(device: torch.device) -> None:
    """The operator's page wants as many blocks in the cache as the requests' lengths add up to."""
    layer = PagedLayer(table=torch.tensor([[1, 2, 3]] * 5))
    layer.check_batch([1, 1, 4, 4, 9], [300, 384, 260, 257, 384])


@check("KV caches of several GiB for each layer", "lower --num-gpu-blocks-override")
def largest_cache(device: torch.device) -> None:
    layer = PagedLayer(table=torch.tensor([[0]]))
    blocks = MAX_ELEMENTS // layer.cache[0, 0].numel()
    needed = blocks * layer.cache[0].nbytes
    if torch.accelerator.get_memory_info(device)[0] < 1.2 * needed:
        raise Skipped(f"It needs {needed / 2**30:.0f} GiB of free memory on the device.")
    layer.cache = layer.cache.new_empty(2, blocks, *layer.cache.shape[2:]).transpose(0, 1)
    layer.table.fill_(blocks - 1)
    key, value = layer.cache_cpu[:, 0].unflatten(2, (layer.kv_heads, -1)).to(device)
    slots = torch.arange((blocks - 1) * BLOCK, blocks * BLOCK).to(device)
    layer.impl.do_kv_cache_update(stand_in(), key, value, layer.cache, slots)
    expect_equal(layer.cache[-1], layer.cache_cpu[:, 0])
    layer.check_batch([4], [BLOCK])


@check("full graphs and the fast path, and silently", _NO_FULL_GRAPHS)
def graph_updates(device: torch.device) -> None:
    """All replays are queued before any result is read, and some batches are padded."""
    batches = ([4, 128, 129], [5], [MAX_LEN, 7], [MAX_LEN, 7], [9, 8, 7])
    for head_size, query_len in product(HEAD_SIZES, (1, 4)):
        passes = [(PagedLayer(head_size, window), 0) for window in (None, 6)]
        with case(f"head size {head_size}, {query_len} tokens for each request"):
            graph = AttentionGraph(current_backend().new_graph_parameters(), passes, 3, query_len)
            for compare in [graph.replay(seq_lens) for seq_lens in batches]:
                compare()


@check("the drafter's graphs", 'set "enforce_eager": true in --speculative-config')
def graph_updates_of_draft_steps(device: torch.device) -> None:
    layers = PagedLayer(), PagedLayer(window=3)
    passes = [(layer, step) for step in range(3) for layer in layers]
    graph = AttentionGraph(current_backend().new_graph_parameters(), passes, 2, 1)
    for compare in [graph.replay([127, 2]), graph.replay([5])]:
        compare()


@check("long contexts in full graphs", _NO_FULL_GRAPHS)
def graph_updates_to_long_contexts(device: torch.device) -> None:
    """CANN splits a long context over cores, with the workspace and tasks of the short capture."""
    layer = PagedLayer(table=(torch.randperm(128) + 1).view(2, 64))
    graph = AttentionGraph(current_backend().new_graph_parameters(), [(layer, 0)], 2, 4)
    for compare in [graph.replay(seq_lens) for seq_lens in ([8192, 5], [9], [4097, 8000])]:
        compare()


@check("images", "pass --language-model-only")
def vision_tower(device: torch.device) -> None:
    for head_size in (64, 72):
        inputs = normal(3, 1, 4, 200, head_size)
        with case(f"head size {head_size}"):
            expect_close(
                torch.nn.functional.scaled_dot_product_attention(*inputs.to(device)),
                torch.nn.functional.scaled_dot_product_attention(*inputs.float()),
            )
