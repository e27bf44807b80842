"""Which graphs the drafter may use."""

import copy
from typing import NamedTuple

from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_accel.observability.startup import note_downgrade


class DraftGraphModes(NamedTuple):
    prefill: CUDAGraphMode
    decode: CUDAGraphMode


def choose_graph_modes(speculator: DraftModelSpeculator, target: CUDAGraphMode) -> DraftGraphModes:
    """The modes that the drafter's own attention layers allow. It reports any downgrade."""
    if speculator.speculative_config.enforce_eager:
        return DraftGraphModes(CUDAGraphMode.NONE, CUDAGraphMode.NONE)
    # A builder that looks at head counts must find the drafter's.
    config = copy.copy(speculator.attn_vllm_config)
    config.model_config = speculator.draft_model_config
    support = attn_utils.get_attn_cg_support(
        speculator.attn_groups, config, speculator.draft_attn_layer_names
    )
    modes = draft_graph_modes(target, support.min_cg_support)
    if modes.prefill != target:
        note_downgrade(
            f"the drafter's graphs are {modes.prefill.name}, not {target.name}, because "
            f"{support.min_cg_attn_backend} supports no more for its shapes",
            "Choose another attention_backend in --speculative-config.",
        )
    return modes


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
