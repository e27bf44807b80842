"""The parts of the model runner that the fast path works with."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.kv_connector import KVConnector
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.compilation.manager import GraphContext
from vllm_accel.drafters.base import Drafter
from vllm_accel.observability.counters import StepCounters
from vllm_accel.round.host_lengths import HostLengths
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.target_pass import TargetPass
from vllm_accel.round.trees import Trees


class RunnerMethods(Protocol):
    """The runner's methods that a round calls. All but the last three are vLLM's."""

    def prepare_dummy_attn(self, input_batch: InputBatch) -> object: ...

    def draft_context(self) -> AbstractContextManager[None]: ...

    def sample(
        self,
        hidden_states: torch.Tensor,
        input_batch: InputBatch,
        grammar_output: GrammarOutput | None,
    ) -> tuple[SamplerOutput, torch.Tensor, torch.Tensor]: ...

    def postprocess_sampled(
        self,
        idx_mapping: torch.Tensor,
        sampled_tokens: torch.Tensor,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        query_start_loc: torch.Tensor | None = None,
    ) -> None: ...

    def count_loras(self, req_ids: list[str]) -> int: ...

    def activate_loras(self, req_ids: list[str], idx_mapping: np.ndarray, query_len: int) -> None:
        """Give every token, and every row of logits, its request's adapter."""

    def activate_dummy_loras(self, shape: RoundShape) -> None: ...


@dataclass(frozen=True)
class RunnerParts:
    config: VllmConfig
    device: torch.device
    context: GraphContext
    counters: StepCounters
    lengths: HostLengths
    runner: RunnerMethods
    target: TargetPass
    drafter: Drafter | None
    draft_logits: DraftLogitsCache | None  # if drafts are sampled
    trees: Trees | None
    # Maps the target's last hidden states to those that its drafter takes.
    hidden_states_for_drafter: Callable[[torch.Tensor], torch.Tensor]
    req_states: RequestState
    input_buffers: InputBuffers
    block_tables: BlockTables
    model_state: DefaultModelState
    attn_groups: list[list[AttentionGroup]]
    kv_cache_config: KVCacheConfig
    kv_connector: KVConnector
    sampler: Sampler
    rejection_sampler: RejectionSampler | None
    masked_token_ids: torch.Tensor | None
    draft_tokens_handler: DraftTokensHandler
    main_stream: torch.Stream
    output_copy_stream: torch.Stream

    @property
    def host_lengths(self) -> bool:
        return self.context.backend.capabilities.host_lengths
