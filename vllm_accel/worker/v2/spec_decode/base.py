"""What the model runner asks of any speculator of ours, besides what vLLM does."""

from abc import abstractmethod

from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.utils import AttentionGroup

from vllm_accel.drafters.base import Drafter
from vllm_accel.drafters.lookup.lookup import Lookup
from vllm_accel.drafters.tree.drafter import TreeDrafter
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.round.shape import RoundShape
from vllm_accel.scheduling.salts import salt_of
from vllm_accel.target.drafter import FusedDrafter
from vllm_accel.target.scratch import Engine


class AccelSpeculator(BaseSpeculator):
    """The defaults are those of a speculator with no model."""

    req_states: RequestState
    lookup: Lookup | None = None
    fused: FusedDrafter | None = None  # only for the kind of drafter that may have one

    @abstractmethod
    def drafter(self) -> Drafter:
        """What the fast path captures in place of `propose`. Call it once the model is loaded."""

    @abstractmethod
    def tree_drafter(self, pool: NodePool) -> TreeDrafter:
        """Call it only if there is no `no_trees_reason`."""

    def no_trees_reason(self) -> str | None:
        return None

    def fallback_reason(self) -> str | None:
        """Why `drafter` cannot be captured in this engine, if it cannot."""
        return None

    def choose_passes(self, target: Engine, shapes: list[RoundShape]) -> None:
        """Try `fused` for the rounds of these shapes, before they are captured."""

    def attention_groups(self) -> list[list[AttentionGroup]]:
        return []

    def attention_layer_names(self) -> set[str]:
        return set()

    def tree_masked_layer_names(self) -> set[str]:
        """Those of its attention layers that attend by a mask when it drafts a tree."""
        return set()

    def padded_rows(self, num_reqs: int) -> int | None:
        """The rows of its later passes off the fast path, which data-parallel ranks match."""
        return None

    def weights_changed(self) -> None:
        """Follow a change to its own weights, or to those that it shares with the target."""

    def add_trials(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        """A step's output, with what the scheduler cannot learn of the drafts by verifying them."""
        return output

    def finish_warm_up(self) -> None:
        if self.lookup is not None:
            self.lookup.clear_counts()

    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        if self.lookup is None:
            return
        self.lookup.add_request(req_index)
        if self.lookup.store is not None:
            self.lookup.store.add_request(req_index, salt_of(new_req_data))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        super().on_requests_finished(finished_req_ids)
        if self.lookup is None or self.lookup.store is None:
            return
        states = self.req_states
        # Sorted, so that every rank's store is the same.
        for req_id in sorted(finished_req_ids & states.req_id_to_index.keys()):
            req_idx = states.req_id_to_index[req_id]
            self.lookup.store.keep_reply(req_idx, int(states.prompt_len.np[req_idx]))
