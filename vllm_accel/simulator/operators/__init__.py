"""Reference kernels for torch_npu's fused operators, behind their real schemas."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vllm_accel.simulator.dispatch import DeviceOperator
from vllm_accel.simulator.errors import SimulatorError
from vllm_accel.simulator.operators import (
    attention,
    cache,
    experts,
    formats,
    latent,
    layers,
    quantised,
    recurrent,
    sparse,
)

# The CPU kernel, its check and, where torch_npu's will not do, its meta kernel.
_REFERENCES: dict[str, tuple[Callable[..., Any], ...]] = {
    "_npu_moe_token_unpermute": (experts.unpermute_for_autograd, experts.check_unpermute),
    "npu_add_rms_norm": (layers.add_rms_norm, layers.check_add_rms_norm),
    "npu_apply_rotary_pos_emb": (layers.apply_rotary, layers.check_apply_rotary),
    "npu_add_rms_norm_quant": (quantised.add_rms_norm_quant, quantised.check_add_rms_norm_quant),
    "npu_dynamic_quant": (quantised.dynamic_quant, quantised.check_dynamic_quant),
    "npu_moe_gating_top_k": (experts.gating, experts.check_gating),
    "npu_moe_init_routing_v2": (experts.init_routing, experts.check_init_routing),
    "npu_moe_token_unpermute": (experts.unpermute, experts.check_unpermute),
    "npu_interleave_rope": (latent.interleave_rope, latent.check_interleave_rope),
    "npu_lightning_indexer": (sparse.indexer, sparse.check_indexer, sparse.indexer_meta),
    "npu_mrope": (layers.mrope, layers.check_mrope),
    "npu_quantize": (quantised.quantize, quantised.check_quantize),
    "npu_recurrent_gated_delta_rule": (recurrent.delta_rule, recurrent.check_delta_rule),
    "npu_rms_norm": (layers.rms_norm, layers.check_rms_norm),
    "npu_rotary_mul": (layers.rotary_mul, layers.check_rotary_mul),
    "npu_scatter_pa_kv_cache": (cache.scatter, cache.check_scatter),
    "npu_sparse_flash_attention": (sparse.attention, sparse.check_attention, sparse.attention_meta),
    "npu_swiglu": (layers.swiglu, layers.check_swiglu),
    "npu_transpose_batchmatmul": (latent.transpose_batchmatmul, latent.check_transpose_batchmatmul),
    "npu_weight_quant_batchmatmul": (quantised.matmul, quantised.check_matmul),
}
# Their weights may be in the NZ format. The last entry says whether int8 weights must be.
_WITH_WEIGHTS: dict[str, tuple[Callable[..., Any], Callable[..., None], bool]] = {
    "npu_grouped_matmul": (experts.grouped_matmul, experts.check_grouped_matmul, False),
    "npu_grouped_matmul_swiglu_quant_v2": (
        experts.matmul_swiglu,
        experts.check_matmul_swiglu,
        True,
    ),
    "npu_quant_matmul": (quantised.quant_matmul, quantised.check_quant_matmul, False),
}
# These take other lengths on every call, or return a cache, so they launch for themselves.
_ATTENTION: dict[str, Callable[..., object]] = {
    "npu_fused_infer_attention_score": attention.attend,
    "npu_fused_infer_attention_score.out": attention.attend_out,
    "_npu_fused_infer_attention_score_get_max_workspace": attention.get_max_workspace,
    "npu_fused_infer_attention_score_v2": attention.attend,
    "npu_fused_infer_attention_score_v2.out": attention.attend_out,
    "_npu_fused_infer_attention_score_v2_get_max_workspace": attention.get_max_workspace,
    "npu_kv_rmsnorm_rope_cache": latent.kv_rmsnorm_rope_cache,
}
# Operators with these words in their names describe memory, and torch_npu itself calls them.
_BOOKKEEPING = ("format", "storage", "data_ptr")

_library = torch.library.Library("npu", "IMPL")


def register() -> None:
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1"):
        namespace, _, name = qualified.partition("::")
        if namespace == "npu" and not any(word in name for word in _BOOKKEEPING):
            _library.impl(name, _kernel_for(name), "PrivateUse1")
    _library.impl("npu_format_cast", formats.format_cast, "PrivateUse1")


def _kernel_for(name: str) -> Callable[..., object]:
    if name in _REFERENCES:
        return DeviceOperator(getattr(torch.ops.npu, name).default, *_REFERENCES[name])
    if name in _WITH_WEIGHTS:
        return formats.WeightOperator(getattr(torch.ops.npu, name).default, *_WITH_WEIGHTS[name])
    return _ATTENTION.get(name) or functools.partial(_refuse, name)


def _refuse(name: str, /, *args: object, **kwargs: object) -> None:
    raise SimulatorError(f"{name} is not simulated. Add it to vllm_accel/simulator/operators.")
