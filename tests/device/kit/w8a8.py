"""Writes weights as a W8A8 checkpoint in the compressed-tensors format."""

import re
from typing import NamedTuple

import torch

# The reference has the checkpoint's weights, but does not round activations to int8. Doing so in
# Transformers costs the best token up to 0.05 deviations in 8,000 choices, where bf16 alone costs
# 0.03. With the wrong experts, a third of all choices are beyond this margin.
TIE_MARGIN = 0.12
STATIC_SCALE = 1 / 32  # reaches 4, and normalised activations seldom pass that


class Scheme(NamedTuple):
    weights: str = "channel"
    static: bool = False

    def group(self, targets):
        int8 = {"num_bits": 8, "type": "int", "symmetric": True}
        inputs = {"strategy": "tensor" if self.static else "token", "dynamic": not self.static}
        return {
            "targets": targets,
            "weights": int8 | {"strategy": self.weights, "dynamic": False},
            "input_activations": int8 | inputs,
        }


# The first pattern that matches a layer decides. Most layers get the usual scheme, which is also
# the only one that vLLM's CUDA experts take.
MIXED = {
    **dict.fromkeys(["lm_head", "mtp.*", ".*visual.*", ".*gate$", ".*in_proj_[ab]$"]),
    r".*layers\.1\.self_attn\.o_proj": None,
    r".*layers\.1\.self_attn\.[qkv]_proj": Scheme("tensor", static=True),
    r".*_proj": Scheme(),
}


def settings(schemes):
    groups = [
        scheme.group(["Linear" if pattern == ".*_proj" else f"re:{pattern}"])
        for pattern, scheme in schemes.items()
        if scheme
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [f"re:{pattern}" for pattern, scheme in schemes.items() if not scheme],
    }


def quantise(weights, schemes):
    """The checkpoint's tensors. `weights` take on the values that those stand for."""
    stored = {}
    for name, weight in weights.items():
        layer = name.removesuffix(".weight")
        scheme = next((s for pattern, s in schemes.items() if re.match(pattern, layer)), None)
        if scheme is None or layer == name:
            stored[name] = weight
            continue
        peaks = (
            weight.abs().amax(1, True) if scheme.weights == "channel" else weight.abs().max()[None]
        )
        scale = (peaks.clamp(min=1e-4) / 127).bfloat16().float()
        codes = (weight / scale).round().clamp(-127, 127)
        weight.copy_(codes * scale)
        stored |= {name: codes.to(torch.int8), f"{layer}.weight_scale": scale}
        if scheme.static:
            stored[f"{layer}.input_scale"] = torch.tensor([STATIC_SCALE])
    return stored
