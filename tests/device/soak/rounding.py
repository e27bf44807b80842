"""Finds the positions at which rounding alone moves a model's logits far.

SmolLM2 has a few, where a token half becomes an attention sink. No 16-bit engine can follow the
fp32 model there.
"""

from contextlib import ExitStack

import torch

COPIES, RIVALS = 64, 5
NOISE = 2**-7.5  # the width of a uniform relative error as large as bf16's


def sway(target, sequence, row, token):
    """How far noise moves `token` and the best tokens against each other, in deviations."""
    generator = torch.Generator(target.device).manual_seed(0)

    def blur(_module, _inputs, output):
        noise = torch.rand(output.shape, generator=generator, device=output.device) - 0.5
        noise[0] = 0  # the first copy stays exact
        return output * (1 + NOISE * noise)

    copies = torch.tensor([sequence[: row + 1]] * COPIES, device=target.device)
    with ExitStack() as hooks:
        for module in target.model.modules():
            if type(module).__name__.endswith(("Linear", "RMSNorm", "DecoderLayer")):
                hooks.enter_context(module.register_forward_hook(blur))
        hidden = target.model(copies, use_cache=False).last_hidden_state
    logits = target.lm_head(hidden[:, -1])
    moves = (logits - logits[0])[:, [token, *logits[0].topk(RIVALS).indices.tolist()]]
    return ((moves.amax(1) - moves.amin(1)).max() / logits[0].std()).item()
