"""Writes weights as an FP8 checkpoint, and makes the reference round as that checkpoint says."""

import re
from functools import partial

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

FP8, LARGEST, BLOCK = torch.float8_e4m3fn, 448.0, 128
# A 16-bit rounding tips some activations to the next FP8 value, so two right models with the same
# rounding still differ. The reference in bf16 costs the best token up to 0.13 deviations in 2,500
# choices, where without FP8 it costs 0.03.
TIE_MARGIN = 0.3
STATIC_SCALE = 1 / 32
_KEPT = ("lm_head", "gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "conv1d", "fc")


def _layers(weights):
    names = (name.removesuffix(".weight") for name in weights if name.endswith(".weight"))
    return [name for name in names if re.search(r"_proj|_qkv$|_z$", name) and not _is_kept(name)]


def _is_kept(name):
    return name.rpartition(".")[2] in _KEPT


def settings(kind, weights):
    """Blocks in the `fp8` format, and channels or a static tensor scale in compressed-tensors'."""
    kept = [layer for name in weights if _is_kept(layer := name.removesuffix(".weight"))]
    if kind == "block":
        scales = {"activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
        return {"quant_method": "fp8", "modules_to_not_convert": kept} | scales
    fp8, static = {"num_bits": 8, "type": "float", "symmetric": True}, kind == "static"
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": "tensor" if static else "channel", "dynamic": False},
        "input_activations": fp8
        | {"strategy": "tensor" if static else "token", "dynamic": not static},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": kept,
    }


def _scales(kind, weight):
    """As they are stored, and for each of `weight`."""
    if kind == "static":  # The same for all, or vLLM would round merged layers again.
        return torch.tensor([2.0**-8]), 2.0**-8
    if kind == "channel":
        scales = (weight.abs().amax(1, True).clamp(min=1e-4) / LARGEST).bfloat16().float()
        return scales, scales
    peaks = weight.abs().unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).amax((1, 3))
    # Powers of two, or DeepGEMM would round the weights again.
    scales = (peaks / LARGEST).log2().ceil().exp2()
    return scales, scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


def quantise(weights, kind):
    """The checkpoint's tensors. `weights` take on the values that those stand for."""
    stored = dict(weights)
    for layer in _layers(weights):
        weight = weights[f"{layer}.weight"]
        scales, spread = _scales(kind, weight)
        codes = (weight / spread).clamp(-LARGEST, LARGEST).to(FP8)
        weight.copy_(codes.float() * spread)
        stored[f"{layer}.weight"] = codes
        stored[f"{layer}.weight_scale{'_inv' if kind == 'block' else ''}"] = scales
        if kind == "static":
            stored[f"{layer}.input_scale"] = torch.tensor([STATIC_SCALE])
    return stored


def _rounded(kind, x):
    groups = x.float().unflatten(-1, (-1, BLOCK if kind == "block" else x.shape[-1]))
    scale = groups.abs().amax(-1, True).clamp(min=1e-10) / LARGEST
    if kind == "static":
        scale = STATIC_SCALE
    values = (groups / scale).clamp(-LARGEST, LARGEST).to(FP8).float() * scale
    return values.flatten(-2).to(x.dtype)


def _experts_forward(kind, experts, x, chosen, weights):
    gate, up = torch.einsum("eoi,ti->teo", experts.gate_up_proj, _rounded(kind, x)).chunk(2, -1)
    gated = _rounded(kind, torch.nn.functional.silu(gate) * up)
    results = torch.einsum("eoi,tei->teo", experts.down_proj, gated)
    return (results[torch.arange(len(x))[:, None], chosen] * weights[..., None]).sum(1)


def round_activations(model, kind):
    for name in _layers(model.state_dict()):
        model.get_submodule(name).register_forward_pre_hook(lambda _, x: _rounded(kind, *x))
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = partial(_experts_forward, kind, module)


def _attend_to_rounded(module, query, key, value, *arguments, **settings):
    key, value = (each.to(FP8).to(each.dtype) for each in (key, value))
    return sdpa_attention_forward(module, query, key, value, *arguments, **settings)


def round_cache(model):
    """With vLLM's default scales of 1."""
    transformers.AttentionInterface.register("fp8_cache", _attend_to_rounded)
    transformers.AttentionMaskInterface.register("fp8_cache", sdpa_mask)
    model.set_attn_implementation("fp8_cache")
