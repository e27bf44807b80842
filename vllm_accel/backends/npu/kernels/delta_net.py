"""Which kernels Gated DeltaNet runs on.

Decode steps use torch_npu's recurrent operator; see `recurrent`. Prompts stay on vLLM's Triton
kernels: on A2 and A3 the chunked operator holds the state in bfloat16, and may overflow if a token
decays it by more than 1/e. The fused convolution exists only for the Ascend 950.
"""

import os
from collections.abc import Callable
from typing import Any

from vllm_accel.backends.npu.kernels import convolution, recurrent, states
from vllm_accel.compat import npu as npu_compat

_FLA = "vllm.third_party.flash_linear_attention.ops"
_OPS = "vllm.model_executor.layers.mamba.ops"
_HOOKS = "vllm.v1.worker.mamba_utils"

REPLACEMENTS: dict[str, Callable[..., Any]] = {
    f"{_FLA}.fused_sigmoid_gating.fused_sigmoid_gating_delta_rule_update": recurrent.update,
    f"{_FLA}.fused_recurrent.fused_recurrent_gated_delta_rule_packed_decode": (
        recurrent.packed_decode
    ),
    # These name `tl.extra.cuda` too, and would read whole tokens beyond the ends of their input.
    f"{_OPS}.causal_conv1d.causal_conv1d_fn": convolution.prefill,
    f"{_OPS}.causal_conv1d.causal_conv1d_update": convolution.decode,
    # Their kernels name `tl.extra.cuda`, which triton-ascend lacks, in a branch that is not taken.
    f"{_OPS}.gather_initial_states.gather_initial_states": states.gather_states,
    f"{_OPS}.scatter_states.scatter_states": states.scatter_states,
    # Lowers, but to code that reads at index -1 for each row that is masked out.
    f"{_HOOKS}.preprocess_mamba_align_fused_kernel": states.plan_moves_kernel,
    # Chains three conditions.
    f"{_HOOKS}.postprocess_mamba_fused_kernel": states.save_at_edge,
    # The gated norm is `npu_rms_norm`, so this kernel is never launched.
    f"{_FLA}.layernorm_guard.warmup_layer_norm_fwd": lambda **_: None,
}

# The tiles of the chunked prefill. `tests/ascend` shows that these fit the on-chip buffer.
TILES: dict[str, dict[str, int]] = {
    f"{_FLA}.cumsum:chunk_local_cumsum_scalar_kernel": {},
    f"{_FLA}.chunk_scaled_dot_kkt:chunk_scaled_dot_kkt_fwd_kernel": {"BK": 128},
    f"{_FLA}.solve_tril:merge_16x16_to_64x64_inverse_kernel": {},
    f"{_FLA}.wy_fast:recompute_w_u_fwd_kernel": {},
    f"{_FLA}.chunk_delta_h:chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 32},
    f"{_FLA}.chunk_o:chunk_fwd_kernel_o": {"BK": 64, "BV": 64},
}


def configure() -> None:
    # vLLM's default is a kernel of its CUDA extension, even on other devices.
    os.environ["VLLM_GDN_DECODE_KERNEL"] = "triton"
    npu_compat.fix_tiles(TILES)
    npu_compat.copy_states_whole()
