"""Verifies drafts by drawing the target's token at each position, and keeping those that match.

For a draft that is certain, this accepts as often as rejection sampling does. But each token is
the very one that the request would draw with no drafter, so a seed gives the same reply however
the depth changes.
"""

import numpy as np
import torch
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.sample.gumbel import murmur3_uniform32
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.config.gains import can_match
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.round.sampling import Sampling, level_of, top_p_sampler


@triton.jit(do_not_specialize=["drafts_ptr", "pos_ptr", "idx_mapping_ptr", "width"])
def _match_kernel(
    sampled_ptr,  # [rows, width]
    counts_ptr,  # [rows]
    drawn_ptr,  # [num_logits]
    drafts_ptr,  # [num_logits]: entry i + 1 guesses `drawn` i, and -1 is no draft
    pos_ptr,  # [num_logits]
    idx_mapping_ptr,  # [num_logits]
    starts_ptr,  # [rows + 1]
    seeds_ptr,  # [max_num_reqs]
    rates_ptr,  # [k] or None: vLLM's synthetic acceptance, for benchmarks
    width,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    start = tl.load(starts_ptr + row)
    num_drafts = tl.load(starts_ptr + row + 1) - start - 1
    offsets = tl.arange(0, BLOCK)
    drawn = tl.load(drawn_ptr + start + offsets, mask=offsets <= num_drafts, other=0).to(tl.int32)
    drafts = tl.load(drafts_ptr + start + offsets + 1, mask=offsets < num_drafts, other=-1)
    if rates_ptr is None:
        kept = drafts == drawn
    else:
        seed = tl.load(seeds_ptr + tl.load(idx_mapping_ptr + start))
        chances = murmur3_uniform32(seed, tl.load(pos_ptr + start), offsets)
        rates = tl.load(rates_ptr + offsets, mask=offsets < num_drafts, other=0.0)
        kept = (drafts >= 0) & (chances < rates)
    accepted = tl.min(tl.where(kept, BLOCK, offsets), axis=0)
    tokens = tl.where(offsets < accepted, drafts, drawn)
    tl.store(sampled_ptr + row * width + offsets, tokens.to(tl.int64), mask=offsets < width)
    tl.store(counts_ptr + row, accepted + 1)


def verifies_by_matching(config: VllmConfig) -> bool:
    """Wherever drafts change with the batch, since vLLM's sampler lets them sway a seeded reply.

    A plain drafter's chain keeps stock vLLM's seeded replies.
    """
    if not can_match(config):
        return False
    options, speculation = SpeculationOptions.of(config), config.speculative_config
    assert speculation is not None
    # Adaptive verification trims drafts in vLLM's sampler.
    lean = options.lean_drafter and not speculation.enable_adaptive_verification
    return bool(options.auto_method or options.tree_nodes or lean)


class MatchingSampler(RejectionSampler):
    def __init__(
        self,
        sampler: Sampler,
        spec_config: SpeculativeConfig,
        device: torch.device,
        backend: DeviceBackend,
    ) -> None:
        super().__init__(sampler, spec_config, device)
        self._top_p_sampler = top_p_sampler(sampler, backend)

    def match(
        self,
        drawn: torch.Tensor,
        drafts: torch.Tensor,
        pos: torch.Tensor,
        expanded_idx_mapping: torch.Tensor,
        starts: torch.Tensor,
        seeds: torch.Tensor,
        width: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens [rows, width], and how many of each row are valid."""
        rows = len(starts) - 1
        sampled, counts = drawn.new_empty(rows, width), starts.new_empty(rows)
        _match_kernel[(rows,)](
            sampled,
            counts,
            drawn,
            drafts,
            pos,
            expanded_idx_mapping,
            starts,
            seeds,
            self.synthetic_conditional_rates,
            width,
            BLOCK=triton.next_power_of_2(self.num_speculative_steps + 1),
            num_warps=1,
        )
        return sampled, counts

    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        states = self.sampler.sampling_states
        temperature, seeds = states.temperature.gpu, states.seeds.gpu
        if self._top_p_sampler and level_of(self.sampler, idx_mapping_np) <= Sampling.TOP_P:
            drawn = self._top_p_sampler(
                logits,
                expanded_idx_mapping,
                pos,
                temperature,
                seeds,
                states.top_k.gpu,
                states.top_p.gpu,
                scaled=False,
            )
        else:
            logits = self.sampler.apply_sampling_params(
                logits,
                expanded_idx_mapping,
                idx_mapping,
                idx_mapping_np,
                pos,
                draft_sampled,
                expanded_local_pos,
                seq_lens_upper_bound_np,
            )
            drawn = gumbel.gumbel_sample(
                logits,
                expanded_idx_mapping,
                temperature,
                seeds,
                pos,
                apply_temperature=False,
                is_drafting=False,
                use_fp64=self.sampler.use_fp64_gumbel,
            )
        width = self.num_speculative_steps + 1
        sampled, counts = self.match(
            drawn, draft_sampled, pos, expanded_idx_mapping, cu_num_logits, seeds, width
        )
        return logits, sampled, counts
