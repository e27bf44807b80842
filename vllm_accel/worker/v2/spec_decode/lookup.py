"""The speculator of `"method": "lookup"`, for a model that has no drafter."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.compilation.manager import RoleGraphManager
from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.lookup.branches import Branches
from vllm_accel.drafters.lookup.drafter import Lookup, request_history
from vllm_accel.drafters.lookup.inputs import Drafted
from vllm_accel.drafters.lookup.trials import TrialReporter


class LookupSpeculator(BaseSpeculator):
    """Implements `Drafter`. It has no weights and no cache, and launches two kernels a step."""

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState):
        self._k = req_states.num_speculative_steps
        self._lookup = Lookup(request_history(req_states, req_states.vocab_size), self._k)
        self.lookup: Lookup | None = self._lookup
        self._drafts = torch.zeros_like(req_states.draft_tokens)
        assert vllm_config.speculative_config is not None
        # Imposed acceptance has nothing to do with the tokens, so only verification shows it.
        imposed = vllm_config.speculative_config.rejection_sample_method == "synthetic"
        reports = SpeculationOptions.of(vllm_config).auto_depth and not imposed
        self.trial_reporter = TrialReporter(self._lookup.copier) if reports else None

    def graph_managers(self) -> list[RoleGraphManager]:
        return []

    def attention_groups(self) -> list[list[AttentionGroup]]:
        return []

    def attention_layer_names(self) -> set[str]:
        return set()

    def fallback_reason(self) -> str | None:
        return None

    def padded_rows(self, num_reqs: int) -> int | None:
        return None

    def refresh_copies(self) -> None:
        pass

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        pass

    def capture(self) -> None:
        pass

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        self._lookup.add_request(req_index)

    def draft(
        self, verified: VerifiedBatch, depth: int, branches: Branches | None = None
    ) -> torch.Tensor:
        return self._draft(
            verified.batch, verified.num_sampled, verified.num_wrong, depth, branches
        )

    def propose(
        self,
        input_batch: InputBatch,
        attn_metadata: dict[str, Any],
        slot_mappings: dict[str, torch.Tensor],
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        last_sampled: torch.Tensor,
        next_prefill_tokens: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        dp_sync_state: DPSyncState | None = None,
        dummy_run: bool = False,
        skip_attn_for_dummy_run: bool = False,
        mm_inputs: tuple[list[torch.Tensor], torch.Tensor] | None = None,
        is_profile: bool = False,
        num_speculative_tokens: int | None = None,
    ) -> torch.Tensor:
        if dummy_run:  # its rows have the indices of real requests
            return self._drafts[: input_batch.num_reqs]
        depth = self._k if num_speculative_tokens is None else num_speculative_tokens
        return self._draft(input_batch, num_sampled, num_rejected, depth)

    def _draft(
        self,
        batch: InputBatch,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        depth: int,
        branches: Branches | None = None,
    ) -> torch.Tensor:
        drafts = self._drafts[: batch.num_reqs]
        self._lookup.draft(
            Drafted(batch.idx_mapping, num_sampled, num_rejected, drafts, depth), branches
        )
        return drafts
