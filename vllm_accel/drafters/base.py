"""What a round asks of a drafter."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch


@dataclass(frozen=True)
class VerifiedBatch:
    """A batch after verification. A pad row has index -1 and samples nothing."""

    batch: InputBatch
    attn_metadata: dict[str, Any]  # the target's
    slot_mappings: dict[str, torch.Tensor]
    hidden_states: torch.Tensor  # [num_tokens, hidden_size]
    aux_hidden_states: list[torch.Tensor] | None
    num_sampled: torch.Tensor  # [rows]
    num_rejected: torch.Tensor  # [rows]
    num_wrong: torch.Tensor  # [rows] the rejected drafts without the missing ones, for lookup
    last_sampled: torch.Tensor  # [max_num_reqs], as are the next three
    next_prefill_tokens: torch.Tensor  # index -1 is valid, for pad rows
    temperature: torch.Tensor  # of sampled drafts: the request's, times `draft_temperature_scale`
    seeds: torch.Tensor
    dp_sync_state: DPSyncState | None


class Drafter(Protocol):
    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        """Drafts [rows, k], of which `depth` are in use, from work that a graph can capture."""

    def weights_changed(self) -> None:
        """Follow a change to its own weights, or to those that it shares with the target."""
