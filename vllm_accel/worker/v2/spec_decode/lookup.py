"""The speculator of `"method": "lookup"`, for a model that has no drafter."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.config.options import SpeculationOptions
from vllm_accel.drafters.lookup.drafters import LookupAlone
from vllm_accel.drafters.lookup.inputs import Drafted
from vllm_accel.drafters.lookup.lookup import Lookup, build_lookup
from vllm_accel.drafters.lookup.trials import TrialReporter
from vllm_accel.drafters.tree.drafter import TreeDrafter
from vllm_accel.drafters.tree.one_pass import LookupGrower
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator


class LookupSpeculator(AccelSpeculator):
    """It has no weights, no cache and no graphs of its own."""

    lookup: Lookup

    def __init__(self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState):
        options, speculation = SpeculationOptions.of(vllm_config), vllm_config.speculative_config
        assert speculation is not None
        self.req_states = req_states
        self.lookup = build_lookup(req_states, req_states.vocab_size, options)
        self._drafts = torch.zeros_like(req_states.draft_tokens)
        self._trials: TrialReporter | None = None
        # Imposed acceptance has nothing to do with the tokens, so only verification shows it.
        if options.auto_depth and speculation.rejection_sample_method != "synthetic":
            self._trials = TrialReporter(self.lookup.copier)

    def drafter(self) -> LookupAlone:
        return LookupAlone(self.lookup, self._drafts)

    def tree_drafter(self, pool: NodePool) -> TreeDrafter:
        grower = LookupGrower(self.drafter(), self.lookup.successors, pool)
        return TreeDrafter(grower, pool, lookup=None)

    def add_trials(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        return output if self._trials is None else self._trials.add_to(output)

    def finish_warm_up(self) -> None:
        super().finish_warm_up()
        if self._trials is not None:
            self._trials.start()

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        pass

    def capture(self) -> None:
        pass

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
        drafts, depth = self._drafts[: input_batch.num_reqs], num_speculative_tokens
        if depth is None:
            depth = self.req_states.num_speculative_steps
        if not dummy_run:  # Its rows have the indices of real requests.
            step = Drafted(input_batch.idx_mapping, num_sampled, num_rejected, drafts, depth)
            self.lookup.draft(step)
        return drafts
