"""What the model runner and the fast path need from a drafter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.compilation.manager import RoleGraphManager
from vllm_accel.drafters.lookup.drafter import Lookup

MultimodalInputs = tuple[list[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class VerifiedBatch:
    """A uniform decode batch after verification. A pad row has index -1 and samples nothing."""

    batch: InputBatch
    attn_metadata: dict[str, Any]  # the target's
    slot_mappings: dict[str, torch.Tensor]
    hidden_states: torch.Tensor  # [num_tokens, hidden_size]
    aux_hidden_states: list[torch.Tensor]
    num_sampled: torch.Tensor  # [rows]
    num_rejected: torch.Tensor  # [rows]
    num_wrong: torch.Tensor  # [rows] the rejected drafts without the missing ones, for lookup
    last_sampled: torch.Tensor  # [max_num_reqs], as are the next three
    next_prefill_tokens: torch.Tensor  # index -1 is valid, for pad rows
    temperature: torch.Tensor
    seeds: torch.Tensor
    dp_sync_state: DPSyncState | None


def propose_without_graphs(
    propose: Callable[..., torch.Tensor], verified: VerifiedBatch, depth: int
) -> torch.Tensor:
    """Call the `propose` of one of vLLM's speculators so that the fast path can capture it."""
    return propose(
        *(verified.batch, verified.attn_metadata, verified.slot_mappings),
        *(verified.hidden_states, verified.aux_hidden_states),
        *(verified.num_sampled, verified.num_rejected),
        *(verified.last_sampled, verified.next_prefill_tokens),
        *(verified.temperature, verified.seeds, verified.dp_sync_state),
        num_speculative_tokens=depth,
        # Launch the drafter's kernels and not its graphs, which cannot be captured.
        is_profile=True,
    )


@runtime_checkable
class Drafter(Protocol):
    """A speculator of vLLM's that can also draft on the fast path."""

    # Set by the runner. The drafter calls `revise` on its finished drafts, on both paths.
    lookup: Lookup | None
    # Set if drafts are sampled, for the rejection sampler.
    draft_logits: DraftLogitsCache | None

    def graph_managers(self) -> list[RoleGraphManager]:
        """The managers that serve steps off the fast path, for the start-up table."""

    def attention_groups(self) -> list[list[AttentionGroup]]: ...

    def attention_layer_names(self) -> set[str]: ...

    def fallback_reason(self) -> str | None:
        """Why `draft` cannot be captured in this engine, if it cannot."""

    def padded_rows(self, num_reqs: int) -> int | None:
        """The rows of its later passes off the fast path, which data-parallel ranks match."""

    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        """Drafts [rows, k], of which `depth` are in use, from work that a graph can capture."""

    def refresh_copies(self) -> None:
        """Follow a change to its own weights, or to those that it shares with the target."""
