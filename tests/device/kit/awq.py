"""Writes weights as an AWQ checkpoint: four bits, with a scale and a zero point for each group."""

import torch

GROUP = 128
SETTINGS = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": GROUP,
    "zero_point": True,
    "version": "gemm",
}
# Where each of eight neighbouring outputs lies in their 32-bit word.
_SHIFTS = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])


def _packed(codes):
    return (codes.long().unflatten(1, (-1, 8)) << _SHIFTS).sum(2).to(torch.int32)


def quantise(weights):
    """The checkpoint's tensors. `weights` take on the values that those stand for."""
    stored = dict(weights)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        groups = stored.pop(name).T.unflatten(0, (-1, GROUP))  # [groups, GROUP, outputs]
        low, high = groups.amin(1, True), groups.amax(1, True)
        # With powers of two, every weight is exact in bf16.
        scales = ((high - low) / 15).log2().ceil().exp2()
        zeros = (-low / scales).round().clamp(0, 15)
        codes = (groups / scales + zeros).round().clamp(0, 15)
        groups.copy_((codes - zeros) * scales)
        layer = name.removesuffix(".weight")
        stored[f"{layer}.qweight"] = _packed(codes.flatten(0, 1))
        stored[f"{layer}.qzeros"] = _packed(zeros[:, 0])
        stored[f"{layer}.scales"] = scales[:, 0].half()
    return stored
