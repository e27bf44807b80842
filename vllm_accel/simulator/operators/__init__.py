"""Reference kernels for torch_npu's fused operators, behind their real schemas."""

import torch

from vllm_accel.simulator.dispatch import DeviceOperator
from vllm_accel.simulator.operators import attention, cache, layers, sampling

_library = torch.library.Library("npu", "IMPL")


def register() -> None:
    for name, compute, check in (
        ("npu_rms_norm", layers.rms_norm, layers.check_rms_norm),
        ("npu_add_rms_norm", layers.add_rms_norm, layers.check_add_rms_norm),
        ("npu_mrope", layers.mrope, layers.check_mrope),
        ("npu_rotary_mul", layers.rotary_mul, layers.check_rotary_mul),
        ("npu_swiglu", layers.swiglu, layers.check_swiglu),
        ("npu_scatter_pa_kv_cache", cache.scatter, cache.check_scatter),
        ("npu_top_k_top_p", sampling.top_k_top_p, sampling.check_top_k_top_p),
    ):
        op = getattr(torch.ops.npu, name).default
        _library.impl(name, DeviceOperator(op, compute, check), "PrivateUse1")
    for name, kernel in (
        ("npu_fused_infer_attention_score", attention.attend),
        ("npu_fused_infer_attention_score.out", attention.attend_out),
        ("_npu_fused_infer_attention_score_get_max_workspace", attention.get_max_workspace),
    ):
        _library.impl(name, kernel, "PrivateUse1")
