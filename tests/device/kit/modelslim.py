"""Writes checkpoints as ModelSlim's `ascendv1` saver does."""

import json
import re
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.device.kit import experts, w8a8

STATIC, DYNAMIC, MIXED, INT4 = "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC"
INPUT_SCALE, INPUT_OFFSET = 1 / 24, -7.0
READERS = {
    "input_layernorm": [f"self_attn.{name}_proj" for name in ("q", "k", "v", "q_a")]
    + ["self_attn.kv_a_proj_with_mqa"],
    "q_a_layernorm": ["q_b_proj"],
    "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
}


class Plan(NamedTuple):
    types: dict  # the first pattern that a layer's name has in it decides
    shifted: bool = False  # smoothing gave the norms a bias
    rotated: bool = False
    rotated_for_mtp: bool = False
    float16: bool = False
    file_suffix: str = ""  # set by the older writer, which also stores smoothed norms twice

    def type_of(self, name):
        kinds = (kind for pattern, kind in self.types.items() if re.search(pattern, name))
        return next(kinds, None) if not name.endswith("bias") else None


def to_codes(weight, kind):
    """The scales are powers of two, so that what the codes stand for is exact in bf16."""
    peaks = weight.float().abs().amax(-1, True).clamp(min=1e-4)
    scales = (peaks / (7 if kind == INT4 else 127)).log2().ceil().exp2()
    return (weight.float() / scales).round(), scales


def layer_tensors(weight, kind, bias=None, float16=False, input_scale=INPUT_SCALE):
    codes, scales = to_codes(weight, kind)
    tensors = {"weight": codes.to(torch.int8)}
    if kind in (STATIC, MIXED):
        folded = input_scale * scales[:, 0]
        added = (0 if bias is None else bias / folded) - INPUT_OFFSET * codes.sum(1)
        tensors |= {
            "input_scale": torch.tensor([input_scale]),
            "input_offset": torch.tensor([INPUT_OFFSET]),
            "deq_scale": folded.view(torch.int32).long() if float16 else folded,
            "quant_bias": added.round().int(),
        }
    if kind == STATIC:
        return tensors
    if kind == INT4:
        tensors["weight"] = tensors["weight"][1::2] << 4 | tensors["weight"][::2] & 15
        tensors["scale_bias"] = 8 * (codes * scales).sum(1, True)
    return tensors | {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}


def quantise(weights, plan):
    """The checkpoint's tensors, and its description."""
    tensors, description = {}, {"version": "1.0.0", "group_size": 0, "metadata": {}, "optional": {}}
    for name, weight in weights.items():
        layer, kind = name.rpartition(".")[0], plan.type_of(name)
        own = {name: weight}
        if kind:
            parts = layer_tensors(weight, kind, weights.get(f"{layer}.bias"), plan.float16)
            own = {f"{layer}.{part}": tensor for part, tensor in parts.items()}
        tensors |= own
        description |= dict.fromkeys(own, kind or "FLOAT")
    return tensors, description


def _shift_norms(weights):
    """The model computes what it did before."""
    for name in list(weights):
        block, _, norm = name.removesuffix(".weight").rpartition(".")
        readers = [f"{block}.{reader}" for reader in READERS.get(norm, ())]
        if readers := [reader for reader in readers if f"{reader}.weight" in weights]:
            shift = weights[f"{block}.{norm}.bias"] = torch.randint(-4, 5, weights[name].shape) / 8
            for reader in readers:
                undone = weights[f"{reader}.weight"].float() @ shift
                weights[f"{reader}.bias"] = weights.get(f"{reader}.bias", 0) - undone


def _store_norms_twice(tensors, description):
    """The copy that must not be used is spoilt: the original, unless a 16-bit layer reads it."""
    for name in [name for name in tensors if name.endswith("norm.weight")]:
        norm, right = name.removesuffix(".weight"), tensors[name]
        bias = tensors.pop(f"{norm}.bias", torch.zeros_like(right))
        description.pop(f"{norm}.bias", None)
        original, smoothed = (right, -right) if norm == "model.norm" else (-right, right)
        own = {f"{norm}.module.weight": smoothed, f"{norm}.module.bias": bias}
        tensors |= own | {name: original}
        description |= dict.fromkeys(own, STATIC)


def _rotate(weights):
    """For a dense model whose norms' weights are 1. A signed permutation keeps every bit."""
    width = weights["model.norm.weight"].numel()
    rotation = torch.eye(width)[torch.randperm(width)] * torch.randn(width).sign()
    for name, weight in weights.items():
        if weight.dim() == 2:
            writes = name.endswith(("o_proj.weight", "down_proj.weight"))
            turned = rotation.T @ weight.float() if writes else weight.float() @ rotation
            weights[name] = turned.to(weight.dtype)
    return rotation


def _rotate_for_mtp(weights):
    """The MTP layer, whose `hnorm` has weights of 1, computes what it did only behind `rot`."""
    (projection,) = (weight for name, weight in weights.items() if "eh_proj" in name)
    width = len(projection)
    weights["rot.weight"] = torch.eye(width, dtype=projection.dtype)[torch.randperm(width)]
    projection[:, width:] = projection[:, width:] @ weights["rot.weight"].T


def convert(folder, plan):
    """Replace the 16-bit checkpoint in `folder`."""
    weights = load_file(folder / "model.safetensors")
    stacked = {n: w for n, w in weights.items() if w.dim() == 3 and plan.type_of(n)}
    weights = {n: w for n, w in weights.items() if n not in stacked} | experts.one_by_one(stacked)
    rotation = _rotate(weights) if plan.rotated else None
    if plan.rotated_for_mtp:
        _rotate_for_mtp(weights)
    if plan.shifted:
        _shift_norms(weights)
    tensors, description = quantise(weights, plan)
    description["is_rot_used"] = plan.rotated_for_mtp
    if plan.file_suffix:
        _store_norms_twice(tensors, description)
    if plan.rotated:
        file = "optional/quarot.safetensors"
        (folder / "optional").mkdir()
        save_file({"global_rotation": rotation}, folder / file)
        description["optional"] = {"quarot": {"rotation_map": {"global_rotation": file}}}
    stored = {name: tensor.clone().contiguous() for name, tensor in tensors.items()}
    save_file(stored, folder / f"quant_model_weights{plan.file_suffix}.safetensors")
    (folder / f"quant_model_description{plan.file_suffix}.json").write_text(json.dumps(description))
    (folder / "model.safetensors").unlink()


def quantised(models_class, plan):
    """`models_class`, with weights that the plan's codes hold exactly."""

    class Quantised(models_class):
        def __init__(self, recipe, samples_drafts=False):
            super().__init__(recipe, samples_drafts)
            self.tie_margin = w8a8.TIE_MARGIN
            bundled = [self.drafter.layer] if recipe.drafter == "mtp" else []
            for model in (self.target, *bundled):
                for name, weight in model.state_dict().items():
                    if kind := plan.type_of(name):
                        weight.copy_(torch.mul(*to_codes(weight, kind)))

        def save(self, folder):
            super().save(folder)
            convert(folder / "target", plan)

    return Quantised
