"""Rounds the judge's weights as the server's, and finds where rounding alone moves logits far.

SmolLM2 has a few such positions, where a token half becomes an attention sink. No 16-bit engine
can follow the fp32 model there.
"""

from contextlib import ExitStack

import torch

COPIES, RIVALS = 64, 5
NOISE = 2**-7.5  # the width of a uniform relative error as large as bf16's
FP8 = torch.float8_e4m3fn
FP8_MAX = torch.finfo(FP8).max
# vLLM merges the layers of each group, and gives their weights one scale.
MERGED_LAYERS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def to_fp8(values, largest):
    scale = largest / FP8_MAX
    return (values / scale).clamp(-FP8_MAX, FP8_MAX).to(FP8).to(values.dtype) * scale


@torch.no_grad()
def round_weights_to_fp8(target):
    """As `--quantization fp8` does.

    The server also rounds these layers' inputs, but bf16's error decides which way each goes. A
    judge that rounded them would only add a second error, so that is left to `sway`.
    """
    for layer in target.model.layers:
        for names in MERGED_LAYERS:
            linears = [layer.get_submodule(name) for name in names]
            largest = max(linear.weight.abs().max() for linear in linears)
            for linear in linears:
                linear.weight.copy_(to_fp8(linear.weight, largest))
                linear.takes_fp8 = True


def sway(target, sequence, row, token):
    """How far noise moves `token` and the best tokens against each other, in deviations."""
    generator = torch.Generator(target.device).manual_seed(0)

    def blur(_module, _inputs, output):
        noise = torch.rand(output.shape, generator=generator, device=output.device) - 0.5
        noise[0] = 0  # the first copy stays exact
        return output * (1 + NOISE * noise)

    def round_each_token(_module, inputs):
        exact, others = inputs[0][:1], inputs[0][1:]
        return torch.cat([exact, to_fp8(others, others.abs().amax(-1, keepdim=True))])

    copies = torch.tensor([sequence[: row + 1]] * COPIES, device=target.device)
    with ExitStack() as hooks:
        for module in target.model.modules():
            if type(module).__name__.endswith(("Linear", "RMSNorm", "DecoderLayer")):
                hooks.enter_context(module.register_forward_hook(blur))
            if getattr(module, "takes_fp8", False):
                hooks.enter_context(module.register_forward_pre_hook(round_each_token))
        hidden = target.model(copies, use_cache=False).last_hidden_state
    logits = target.lm_head(hidden[:, -1])
    moves = (logits - logits[0])[:, [token, *logits[0].topk(RIVALS).indices.tolist()]]
    return ((moves.amax(1) - moves.amin(1)).max() / logits[0].std()).item()
