"""Long queries, over keys and values that are expanded from the latent cache."""

from collections.abc import Callable
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor

from vllm_accel.backends.npu.fused_attention import CAUSAL
from vllm_accel.backends.npu.latent.cache import LatentCache
from vllm_accel.backends.npu.latent.passes import Pass


def attend_expanded(
    query: Tensor,  # [T, num_heads, 128]
    rotary_query: Tensor,  # [T, num_heads, ROTARY_SIZE]
    output: Tensor,  # [T, num_heads, 128]
    cache: LatentCache,  # holds this step's tokens too
    passes: list[tuple[Pass, Tensor]],  # each with the cache slots of its keys
    expand: Callable[[Tensor], Tensor],  # latents to [num_keys, num_heads * (128 + 128)]
    mask: Tensor,
    scale: float,
) -> None:
    num_heads = query.shape[1]

    def attend(step: Pass, slots: Tensor) -> tuple[Tensor, Tensor]:
        latents, rotary_keys = cache.read(slots)
        keys, values = expand(latents).view(len(slots), num_heads, -1).chunk(2, dim=-1)
        results: tuple[Tensor, Tensor] = torch_npu.npu_fused_infer_attention_score(
            query[step.tokens].contiguous(),
            keys.contiguous(),
            values.contiguous(),
            query_rope=rotary_query[step.tokens],
            key_rope=rotary_keys[:, None].expand(-1, num_heads, -1).contiguous(),
            actual_seq_lengths=[*accumulate(step.query_lens)],
            actual_seq_lengths_kv=[*accumulate(map(len, step.keys))],
            num_heads=num_heads,
            num_key_value_heads=num_heads,
            scale=scale,
            input_layout="TND",
            softmax_lse_flag=True,
            **({"atten_mask": mask, "sparse_mode": CAUSAL} if step.causal else {}),
        )
        return results

    for index, (step, slots) in enumerate(passes):
        part, part_lse = attend(step, slots)  # the log-sum-exp is [tokens, num_heads, 1]
        if step.causal:
            total, total_lse = part, part_lse
        else:
            total = torch.lerp(total.float(), part.float(), (part_lse - total_lse).sigmoid())
            total_lse = torch.logaddexp(total_lse, part_lse)
        if index + 1 == len(passes) or passes[index + 1][0].causal:
            output[step.tokens] = total
