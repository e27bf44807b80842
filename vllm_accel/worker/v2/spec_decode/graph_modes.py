"""Which graphs the drafter may use."""

from typing import NamedTuple

from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport


class DraftGraphModes(NamedTuple):
    prefill: CUDAGraphMode
    decode: CUDAGraphMode


EAGER = DraftGraphModes(CUDAGraphMode.NONE, CUDAGraphMode.NONE)


def draft_graph_modes(target: CUDAGraphMode, support: AttentionCGSupport) -> DraftGraphModes:
    """The target's graph mode, narrowed to what the drafter's attention supports."""
    # Draft prefill reads the target's padded metadata, so its full graphs must have the
    # target's shapes, or it has none.
    needed = AttentionCGSupport.UNIFORM_BATCH
    if target.mixed_mode() == CUDAGraphMode.FULL:
        needed = AttentionCGSupport.ALWAYS
    prefill = target
    if support.value < needed.value:
        piecewise = target.has_piecewise_cudagraphs()
        prefill = CUDAGraphMode.PIECEWISE if piecewise else CUDAGraphMode.NONE
    full_decode = target.has_full_cudagraphs() and support != AttentionCGSupport.NEVER
    return DraftGraphModes(
        prefill, CUDAGraphMode.FULL_DECODE_ONLY if full_decode else CUDAGraphMode.NONE
    )
