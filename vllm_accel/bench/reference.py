"""Checks replies against the target itself, run in fp32 by Transformers."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from vllm_accel.bench.results import Reply

# The gap of a token that the settings forbid, and the error of logprobs that are missing.
FAR = 99.0
_BISECTIONS = 12
_WIDEST_TOP_P_GAP = 16.0


@torch.inference_mode()
def score_replies(model: str, device: str, replies: Sequence[Reply]) -> None:
    """Give each reply its `gap`, and its `logprob_error` if it asked for logprobs."""
    # Some releases of Transformers want its `kernels` package unless they are told otherwise.
    target: Any = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, use_kernels=False
    )
    target.to(device)
    eos = target.generation_config.eos_token_id
    stop_ids = [eos] if isinstance(eos, int) else list(eos or ())
    # Engines often agree.
    alike: dict[str, list[Reply]] = {}
    for reply in replies:
        key = json.dumps([reply.prompt_token_ids, reply.token_ids, reply.settings])
        alike.setdefault(key, []).append(reply)
    for group in alike.values():
        first = group[0]
        ids = torch.tensor(first.prompt_token_ids + first.token_ids, device=device)
        new = len(first.token_ids)
        output = target(ids[None, :-1], use_cache=False, logits_to_keep=new)
        logits = output.logits[0, -new:]  # [new, vocab]
        adjusted = adjust(logits, ids[:-new], ids[-new:], first.settings, stop_ids)
        gap = worst_gap(adjusted, ids[-new:], first.settings)
        for reply in group:
            if reply.settings.get("logprobs"):
                reply.logprob_error = _logprob_error(logits, ids[-new:], reply)
            reply.gap, reply.prompt_token_ids, reply.logprobs = gap, [], []


def adjust(
    logits: torch.Tensor,
    prompt: torch.Tensor,
    reply: torch.Tensor,
    settings: dict[str, Any],
    stop_ids: Sequence[int],
) -> torch.Tensor:
    """The logits of each position of a reply after biases, masks and penalties, in vLLM's order."""
    logits = logits.clone()  # [new, vocab]
    if allowed := settings.get("allowed_token_ids"):
        mask = torch.full_like(logits[0], -math.inf)
        mask[allowed] = 0
        logits += mask
    for token, bias in (settings.get("logit_bias") or {}).items():
        logits[:, int(token)] += bias
    logits[: settings.get("min_tokens") or 0, list(stop_ids)] = -math.inf

    chosen = torch.zeros_like(logits).scatter_(1, reply[:, None], 1)
    counts = chosen.cumsum(0) - chosen  # of the reply's tokens before each position
    seen = counts > 0
    additive = settings.get("frequency_penalty", 0) * counts
    additive += settings.get("presence_penalty", 0) * seen
    seen[:, prompt] = True
    repetition = settings.get("repetition_penalty", 1)
    penalised = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(seen, penalised, logits) - additive


def worst_gap(logits: torch.Tensor, reply: torch.Tensor, settings: dict[str, Any]) -> float:
    """How far the logits above a token must fall before it can be drawn, for the worst token."""
    above = logits - logits.gather(1, reply[:, None])  # [new, vocab]
    best = above.amax(dim=1).max().item()
    if not math.isfinite(best):
        return FAR
    if not (temperature := settings.get("temperature")):
        return best
    gap = 0.0
    if (top_k := settings.get("top_k", 0)) > 0:
        gap = max(gap, above.topk(min(top_k, above.shape[1])).values[:, -1].max().item())
    if min_p := settings.get("min_p"):
        gap = max(gap, best + temperature * math.log(min_p))
    return max(gap, _top_p_gap(above, temperature, settings.get("top_p", 1)))


def _top_p_gap(above: torch.Tensor, temperature: float, top_p: float) -> float:
    def is_drawable(fall: float) -> bool:
        """A token is in the nucleus if the likelier ones hold less than top_p."""
        lowered = torch.where(above > 0, above - fall, above)
        mass = (lowered / temperature).softmax(dim=1).where(lowered > 0, 0).sum(dim=1)
        return bool(mass.max() < top_p)

    if top_p >= 1 or is_drawable(0):
        return 0.0
    low, high = 0.0, _WIDEST_TOP_P_GAP
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_drawable(middle) else (middle, high)
    return high


def _logprob_error(logits: torch.Tensor, ids: torch.Tensor, reply: Reply) -> float:
    """vLLM reports the logprobs of the raw logits, before any setting."""
    if len(reply.logprobs) != len(ids):
        return FAR
    logprobs = logits.log_softmax(dim=1)
    expected = torch.stack([logprobs.gather(1, ids[:, None])[:, 0], logprobs.amax(dim=1)], dim=1)
    errors = (expected - expected.new_tensor(reply.logprobs)).abs()  # [new, 2]
    # Without top_logprobs, a reply does not tell the best one.
    errors = errors if reply.settings.get("top_logprobs") else errors[:, 0]
    return errors.nan_to_num(FAR).max().item()
