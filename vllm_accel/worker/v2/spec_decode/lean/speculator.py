"""Our speculators with `lean_drafter` on."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import CUDAGraphMode
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator

from vllm_accel.logger import logger
from vllm_accel.observability.startup import note_downgrade
from vllm_accel.worker.v2.spec_decode.lean.advance import advance
from vllm_accel.worker.v2.spec_decode.lean.frequent_vocab import rank_tokens
from vllm_accel.worker.v2.spec_decode.lean.kernels import argmax_candidates
from vllm_accel.worker.v2.spec_decode.lean.layers import quantise_layers, refresh_layers
from vllm_accel.worker.v2.spec_decode.lean.lm_head import (
    GreedyHead,
    SamplingHead,
    Shard,
    unsupported_reason,
)
from vllm_accel.worker.v2.spec_decode.speculator import AccelSpeculator


class LeanSpeculator(AccelSpeculator):
    # At most one is set, and neither if the model must keep its own head.
    greedy_head: GreedyHead | None = None
    sampling_head: SamplingHead | None = None
    # The first decode step's slots and attention metadata were made just now.
    _first_step_ready = False

    @torch.no_grad()
    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        if self.speculative_config.prefill_context_kv_only:
            note_downgrade(
                "no lean drafter, as prefill_context_kv_only drafts nothing",
                'Set "lean_drafter": false in --speculative-config.',
            )
            return
        matmul = self.context.backend.low_precision_matmul()
        vocab_size = self.vllm_config.model_config.get_vocab_size()
        reasons = quantise_layers(self.model, target_model, matmul)
        copied = f"{list(reasons.values()).count(None)} of {len(reasons)} linear layers"
        reasons["the head"] = unsupported_reason(self.model, self.hidden_size, vocab_size, matmul)
        if reasons["the head"] is None:
            shard = Shard(self.model, vocab_size)
            if self.use_draft_logits or self.use_acceptance_estimator:
                self.sampling_head = SamplingHead(shard, matmul)
            else:
                self.greedy_head = GreedyHead(shard, matmul, self.max_num_reqs, self._rank_tokens)
            copied += f" and the head ({self.greedy_head or self.sampling_head})"
        logger.info("vllm_accel: the lean drafter quantised %s.%s", copied, _left(reasons))

    def _rank_tokens(self) -> np.ndarray:
        config = self.vllm_config.model_config
        tokenizer = cached_tokenizer_from_config(config)
        if tokenizer is None:
            note_downgrade(
                "with skip_tokenizer_init, the lean drafter's core is the lowest ids",
                "Load the tokenizer to draft well in languages whose ids are high.",
            )
            stops = getattr(config.hf_text_config, "eos_token_id", None)
            return rank_tokens(config.get_vocab_size(), [], np.ravel(stops or []).tolist())
        texts = (tokenizer.decode([token]) for token in range(len(tokenizer)))
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        return rank_tokens(config.get_vocab_size(), texts, special)

    @torch.inference_mode()
    def refresh_copies(self) -> None:
        """Follow a change to the drafter's weights, or to a head that it shares."""
        refresh_layers(self.model)
        if head := self.greedy_head or self.sampling_head:
            head.refresh()

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.greedy_head and self.greedy_head.request_vocab:
            self.greedy_head.request_vocab.add_request(req_index, new_req_data.prefill_token_ids)

    def on_prefill_begin(self, num_reqs: int) -> None:
        super().on_prefill_begin(num_reqs)
        if self.greedy_head and self.greedy_head.request_vocab:
            # The drafter's query ends with the tokens that this round has just produced.
            self.greedy_head.request_vocab.note(
                self.idx_mapping[:num_reqs],
                self.input_buffers.input_ids,
                self.input_buffers.query_start_loc,
                self.last_token_indices,
                recent=self.num_speculative_steps + 1,
            )

    def compute_draft_logits(self, hidden_states: torch.Tensor, spec_step_idx: int) -> torch.Tensor:
        if self.sampling_head is None:
            return super().compute_draft_logits(hidden_states, spec_step_idx)
        return self.sampling_head.logits(hidden_states).to(self.vllm_config.model_config.head_dtype)

    def sample_draft(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.greedy_head is None:
            return super().sample_draft(hidden_states, *args, **kwargs)
        return argmax_candidates(self.greedy_head.top_candidates(hidden_states, self.idx_mapping))

    def _run_fused_multi_step_decode(self, *args: Any) -> None:
        # vLLM prepares the first step here, unless it replays a graph that does so itself.
        self._first_step_ready = True
        try:
            super()._run_fused_multi_step_decode(*args)
        finally:
            self._first_step_ready = False

    def _fused_multi_step_decode(
        self,
        num_reqs: int,
        num_tokens_padded: int,
        attn_metadata: dict[str, Any] | None,
        slot_mappings: dict[str, torch.Tensor] | None,
        num_tokens_across_dp: torch.Tensor | None,
        cudagraph_runtime_mode: CUDAGraphMode,
        num_speculative_steps: int,
    ) -> None:
        """Greedy steps of three kernels each, besides the model's own."""
        inputs = (attn_metadata, slot_mappings, num_tokens_across_dp, cudagraph_runtime_mode)
        head, group = self.greedy_head, self._only_cache_group() if attn_metadata else None
        if head is None or attn_metadata is None or group is None:
            super()._fused_multi_step_decode(
                num_reqs, num_tokens_padded, *inputs, num_speculative_steps
            )
            return
        if not self._first_step_ready:
            self.block_tables.compute_slot_mappings(
                self.idx_mapping[:num_reqs],
                self.input_buffers.query_start_loc,
                self.input_buffers.positions,
                num_tokens_padded,
            )
        lasting = self.context.backend.lasting_draft_metadata_builders()
        lasts = all(type(g.get_metadata_builder()) in lasting for g in self.attn_groups[group])
        for step in range(1, num_speculative_steps):
            if not lasts or (step == 1 and not self._first_step_ready):
                self._update_draft_decode_metadata(attn_metadata, num_reqs)
            self._prepare_eplb_forward(num_reqs)
            for_head, for_next_step = self._run_model(num_tokens_padded, *inputs)
            candidates = head.top_candidates(for_head[:num_reqs], self.idx_mapping)
            advance(self, group, step, candidates, for_next_step)

    def _only_cache_group(self) -> int | None:
        """The drafter's cache group, if it has one, with a plain slot for each token."""
        tables, used = self.block_tables, [i for i, row in enumerate(self.attn_groups) if row]
        plain = len(used) == 1 and tables.cp_size == 1 and tables._slot_mapping_enabled[used[0]]
        return used[0] if plain else None


def _left(reasons: dict[str, str | None]) -> str:
    names = defaultdict(list)
    for name, reason in reasons.items():
        if reason is not None:
            names[reason].append(name)
    return "".join(f" Left alone ({why}): {', '.join(group)}." for why, group in names.items())


class LeanEagleSpeculator(LeanSpeculator, EagleSpeculator):
    """Serves `eagle` and `eagle3`."""


class LeanMTPSpeculator(LeanSpeculator, MTPSpeculator):
    """Serves `mtp`."""


LEAN_REPLACEMENTS: dict[type, type[AccelSpeculator]] = {
    EagleSpeculator: LeanEagleSpeculator,
    MTPSpeculator: LeanMTPSpeculator,
}
