"""npu_scatter_pa_kv_cache: writes new keys and values into the paged cache."""

from collections import Counter

import torch
from torch import Tensor

from vllm_accel.simulator.operators.rules import FLOATS, INDICES, Rules

_RULES = Rules("npu_scatter_pa_kv_cache")
_GARBAGE = 99


def check_scatter(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str | None = "PA_NZ",
    **compression: Tensor | None,
) -> None:
    rules = _RULES
    rules.require(cache_mode in (None, "Norm"), 'a cache in ND format needs `cache_mode="Norm"`')
    rules.simulated(all(tensor is None for tensor in compression.values()), "compression")
    rules.dtype((*FLOATS, torch.int8), key=key)
    rules.dtype([key.dtype], value=value, key_cache=key_cache, value_cache=value_cache)
    rules.dtype(INDICES, slot_mapping=slot_mapping)
    rules.contiguous(key=key, value=value, slot_mapping=slot_mapping)
    rules.contiguous(key_cache=key_cache, value_cache=value_cache)
    rules.require(
        key.dim() == value.dim() == 3 and key.shape[:2] == value.shape[:2],
        "`key` and `value` must be [tokens, heads, head_size]",
    )
    rules.require(slot_mapping.shape == key.shape[:1], "`slot_mapping` must be [tokens]")
    for new, cache in ((key, key_cache), (value, value_cache)):
        rules.require(
            cache.shape == key_cache.shape[:2] + new.shape[1:],
            "each cache must be [blocks, block_size, heads, head_size]",
        )


def scatter(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    **_: object,
) -> None:
    for new, cache in ((key, key_cache), (value, value_cache)):
        write_rows(_RULES, cache, slot_mapping, new)


def write_rows(rules: Rules, cache: Tensor, slots: Tensor, new: Tensor) -> None:
    written = slots >= 0  # CANN's kernels skip a negative slot, as a pad token has
    counts = Counter(slots[written].tolist())
    rows = cache.flatten(0, 1)
    for slot in counts:
        rules.require(slot < len(rows), f"slot {slot} is beyond the last, {len(rows) - 1}")
    rows.index_copy_(0, slots[written].long(), new[written])
    # The pages leave a repeated slot undefined. Dummy batches repeat one that nothing reads, so
    # it gets garbage and is not refused.
    rows[[slot for slot, count in counts.items() if count > 1]] = _GARBAGE
