"""Experts for the tiny targets, with routers that rounding cannot sway.

A token whose router is near a tie would get another expert in bf16 than in fp32, and its logits
would jump. So the first few channels of the residual stream belong to the routers. The embedding
fills them with well-spaced levels in a random order, and no layer writes to them.
"""

import torch

EXPERTS, CHOICES = 8, 3
SETTINGS = {
    "num_experts": EXPERTS,
    "num_experts_per_tok": CHOICES,
    "moe_intermediate_size": 128,
    "norm_topk_prob": True,
}


def has_experts(family):
    return "moe" in family


def fill_experts(block, strength):
    for weight in (block.experts.gate_up_proj, block.experts.down_proj):
        weight.normal_(std=weight.shape[-1] ** -0.5)
    block.experts.down_proj *= strength
    if hasattr(block, "shared_expert"):
        block.shared_expert.down_proj.weight *= strength
    block.gate.weight.zero_()
    block.gate.weight[torch.randperm(EXPERTS), torch.arange(EXPERTS)] = 1.5


def reserve_router_channels(model):
    embeddings = model.model.embed_tokens.weight
    orders = torch.rand(len(embeddings), EXPERTS).argsort(1)
    embeddings[:, :EXPERTS] = torch.linspace(-1.5, 1.5, EXPERTS)[orders]
    embeddings /= embeddings.square().mean(1, keepdim=True).sqrt()
    for name, weight in model.named_parameters():
        if any(part in name for part in ("o_proj", "out_proj", "down_proj")):
            weight[..., :EXPERTS, :] = 0


def one_by_one(weights):
    """Transformers stacks a layer's experts. Qwen3's checkpoints have a matrix for each."""
    apart = {}
    for name, weight in weights.items():
        prefix, stacked, kind = name.partition(".experts.")
        if not stacked:
            apart[name] = weight
            continue
        kinds = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        for index, expert in enumerate(weight):
            for kind, matrix in zip(kinds, expert.chunk(len(kinds)), strict=True):
                apart[f"{prefix}.experts.{index}.{kind}.weight"] = matrix
    return apart
