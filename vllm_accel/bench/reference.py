"""Checks replies against the target itself, run in fp32 by Transformers."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM

from vllm_accel.bench.results import Reply


@torch.inference_mode()
def score_replies(model: str, device: str, replies: Sequence[Reply]) -> None:
    """Give each reply its `gap`: how far its worst token's logit is below the best one's."""
    target: torch.nn.Module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    target.to(device)
    # Engines often agree.
    gaps: dict[tuple[tuple[int, ...], ...], float] = {}
    for reply in replies:
        key = (tuple(reply.prompt_token_ids), tuple(reply.token_ids))
        if key not in gaps:
            ids = torch.tensor(reply.prompt_token_ids + reply.token_ids, device=device)
            new = len(reply.token_ids)
            output = target(ids[None, :-1], use_cache=False, logits_to_keep=new)
            logits = output.logits[0, -new:]  # [new, vocab]
            chosen = logits.gather(1, ids[-new:, None])[:, 0]
            gaps[key] = (logits.amax(dim=1) - chosen).max().item()
        reply.gap, reply.prompt_token_ids = gaps[key], []
