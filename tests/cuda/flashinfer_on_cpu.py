"""Stands in for FlashInfer's kernels in fp32, so that vLLM's own backend for them runs on the CPU.

vLLM still chooses the kernels, builds their metadata, and lays out and writes the cache.
"""

import sys
from contextlib import nullcontext
from importlib import import_module
from unittest import mock

import torch

FP8 = torch.float8_e4m3fn


def _attend(query, cache, layout, pages, lengths, starts, scales, window_left, out):
    """Request i has the queries from `starts[i]`, and `lengths[i]` keys in its `pages[i]`."""
    for own, length, start, end in zip(pages, lengths, starts, starts[1:], strict=False):
        if not length or start == end:
            continue
        keys, values = (each[own.long()].float() for each in cache)
        if layout == "HND":
            keys, values = keys.transpose(1, 2), values.transpose(1, 2)
        sharing = query.shape[1] // keys.shape[2]
        keys, values = (
            each.flatten(0, 1)[:length].repeat_interleave(sharing, 1) for each in (keys, values)
        )
        scores = scales[0] * torch.einsum("qhd,khd->hqk", query[start:end].float(), keys)
        distance = torch.arange(length - end + start, length)[:, None] - torch.arange(length)
        hidden = (distance < 0) | ((distance > window_left) & (window_left >= 0))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        out[start:end] = scales[1] * torch.einsum("hqk,khd->qhd", weights, values)


def _by_block_tables(query, kv_cache, block_tables, seq_lens, window_left, out, **given):
    """trtllm-gen's two kernels, and XQA."""
    starts = given.get("cum_seq_lens_q")
    if starts is None:
        starts = given.get("q_cu_seq_lens")
    if starts is None:
        starts = torch.arange(len(seq_lens) + 1) * given["q_len_per_req"]
    layout, scales = given.get("kv_layout", "HND"), (given["bmm1_scale"], given["bmm2_scale"])
    lengths, starts = seq_lens.tolist(), starts.tolist()
    _attend(query, kv_cache, layout, block_tables, lengths, starts, scales, window_left, out)


def _seq_lens(indptr, last_page_len, page_size):
    return (indptr.diff() - 1).clamp(min=0) * page_size + last_page_len


class _Planned:
    """The native kernels, which know only what their last plan told them."""

    def __init__(self, _workspace, layout, use_cuda_graph=False, **_buffers):
        self._layout, self.is_cuda_graph_enabled = layout, use_cuda_graph

    def _keep(self, starts, indptr, indices, last_page_len, given):
        self._starts = starts.tolist()
        self._pages = indices[indptr[0] : indptr[-1]].clone().split(indptr.diff().tolist())
        self._lengths = _seq_lens(indptr, last_page_len, given["page_size"]).tolist()
        self._window_left, self._sm_scale = given["window_left"], given["sm_scale"]
        self._logits_soft_cap, self._causal = 0.0, True

    def run(self, query, cache, q_scale, k_scale, v_scale, out, **_unused):
        scales = self._sm_scale * q_scale * k_scale, v_scale
        plan = self._pages, self._lengths, self._starts
        _attend(query, cache, self._layout, *plan, scales, self._window_left, out)


class _Prefill(_Planned):
    def plan(self, qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, **given):
        self._keep(qo_indptr, paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, given)


class _Decode(_Planned):
    def plan(self, indptr, indices, last_page_len, q_len_per_req, **given):
        self._keep(torch.arange(len(indptr)) * q_len_per_req, indptr, indices, last_page_len, given)


def _rounded(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(FP8)


def _write_cache(key, value, key_cache, value_cache, slots, kind, *scales):
    """The caches are [blocks, block_size, kv_heads, head_size]."""
    real = (slots >= 0).nonzero()[:, 0]
    for new, cache, scale in zip((key, value), (key_cache, value_cache), scales, strict=True):
        kept = _rounded(new[real], scale).view(cache.dtype) if kind == "fp8" else new[real]
        cache[slots[real] // cache.shape[1], slots[real] % cache.shape[1]] = kept


def _on_the_host():
    """vLLM enters this where it reads lengths from the device, to plan."""
    assert not torch.cuda.is_current_stream_capturing(), "FlashInfer plans inside a graph"
    return nullcontext()


def install(has_cubins):
    library = mock.Mock(
        BatchAttentionWithAttentionSinkWrapper=type("Sinks", (), {}),
        BatchPrefillWithCausalBidirectionalRangesWrapper=type("Ranges", (), {}),
        BatchDecodeWithPagedKVCacheWrapper=_Decode,
        BatchPrefillWithPagedKVCacheWrapper=_Prefill,
        FP4Tensor=type("FP4Tensor", (), {}),
        fast_decode_plan=_Decode.plan,
        get_seq_lens=_seq_lens,
        trtllm_batch_context_with_kv_cache=_by_block_tables,
        trtllm_batch_decode_with_kv_cache=_by_block_tables,
    )
    utilities = import_module("vllm.utils.flashinfer")
    utilities.has_nvidia_artifactory = lambda: has_cubins
    modules = ("flashinfer", "flashinfer.decode", "flashinfer.prefill", "flashinfer.utils")
    sys.modules |= dict.fromkeys(modules, library)
    backend = import_module("vllm.v1.attention.backends.flashinfer")
    sys.modules |= dict.fromkeys(modules)  # Nothing else of vLLM's may find it.
    backend.flashinfer_xqa_batch_decode_with_kv_cache = _by_block_tables
    backend.gpu_sync_allowed = _on_the_host
    backend.pin_host_range_buf = backend._get_multi_ctas_kv_counter_buffer = lambda *_: None
    backend.trtllm_workspace_buffer = torch.zeros(1)
    backend.custom_ops = mock.Mock(scaled_fp8_quant=lambda x, scale: (_rounded(x, scale), scale))
    torch.ops._C_cache_ops.reshape_and_cache_flash = _write_cache
