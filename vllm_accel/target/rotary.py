"""A model's own cosines and sines, whichever way it scales them."""

from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import MRotaryEmbedding, RotaryEmbedding

from vllm_accel.backends.fused_pass import Rotary
from vllm_accel.target import NotCovered

# Drafts may stand this far past the longest sequence.
_SPARE_POSITIONS = 64


def native_rotary(rotary: Any) -> Rotary:
    forward = getattr(type(rotary), "forward_native", None)
    by_table = forward in (RotaryEmbedding.forward_native, MRotaryEmbedding.forward_native)
    if not (by_table and rotary.is_neox_style):
        raise NotCovered(f"its rotary embedding is a {type(rotary).__name__}")
    table = rotary.cos_sin_cache
    if not (sections := getattr(rotary, "mrope_section", None)):
        return Rotary(table)
    if not rotary.mrope_interleaved:
        raise NotCovered("its M-RoPE is not interleaved")
    # Time, height and width take turns. Time also gets the pairs past the other two's sections.
    axes = [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(sum(sections))]
    return Rotary(table, torch.tensor(axes, device=table.device))


def transformers_rotary(rotary: Any, like: torch.Tensor, max_model_len: int) -> Rotary:
    if "dynamic" in rotary.rope_type:
        raise NotCovered("its rotary embedding changes with the length")
    # Transformers computes them in each pass, twice over for the two halves of a head.
    positions = torch.arange(max_model_len + _SPARE_POSITIONS, device=like.device)
    return Rotary(
        torch.cat([both[0].chunk(2, -1)[0] for both in rotary(like, positions[None])], -1)
    )
