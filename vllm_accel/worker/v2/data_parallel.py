"""Data-parallel ranks of an MoE model must pad every pass alike, on or off the fast path."""

from dataclasses import replace

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu import dp_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.dp_utils import DPSyncState

from vllm_accel.round.batch import UNEVEN_DRAFTS, OffFastPath, RoundBatch
from vllm_accel.round.hooks import RoundHook
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator

Agreement = tuple[BatchExecutionDescriptor, DPSyncState | None]


def idle_step_at(depth: int, dummy: SchedulerOutput) -> SchedulerOutput:
    """An idle rank's dummy batch, which vLLM makes for the ceiling, at the ranks' agreed depth."""
    return replace(
        dummy,
        num_scheduled_tokens=dict.fromkeys(dummy.num_scheduled_tokens, depth + 1),
        total_num_scheduled_tokens=len(dummy.num_scheduled_tokens) * (depth + 1),
        num_spec_tokens_to_schedule=depth,
    )


class RanksDiffer(OffFastPath):
    """The step's one collective has run, so vLLM's runner must be given its result."""

    def __init__(self, reason: str, agreement: Agreement) -> None:
        super().__init__(reason)
        self.agreement = agreement


class DataParallelHook(RoundHook):
    """It must be the last hook, since no other may refuse a step after the collective."""

    def __init__(self, target: CudaGraphManager, speculator: AccelSpeculator | None) -> None:
        self._target = target
        self._speculator = speculator

    def admit(self, step: SchedulerOutput, batch: RoundBatch) -> RoundBatch:
        """`batch` with the padding that the ranks agree on."""
        # The ranks compare their scheduled counts. And a round drafts as deep as it verifies,
        # where a rank off the fast path would make fewer passes, and so fewer collectives.
        if batch.lacks_drafts or step.num_spec_tokens_to_schedule != batch.shape.drafts.depth:
            raise OffFastPath(UNEVEN_DRAFTS)
        agreement = self._agree(batch)
        (desc, sync_state), shape = agreement, batch.shape
        if sync_state is None or desc.uniform_token_count != shape.verify_len:
            raise RanksDiffer("another data-parallel rank is not decoding", agreement)
        # An idle rank drafts through its managers, whose padding may differ from the target's.
        if (
            self._speculator is not None
            and shape.drafts.depth > 1
            and self._speculator.padded_rows(sync_state.num_reqs) not in (None, desc.num_reqs)
        ):
            raise RanksDiffer("data-parallel ranks pad their drafts differently", agreement)
        if desc.num_reqs == shape.rows:
            return batch
        assert desc.num_reqs is not None  # Only a piecewise graph has no rows.
        return replace(batch, shape=replace(shape, rows=desc.num_reqs))

    def _agree(self, batch: RoundBatch) -> Agreement:
        """Take part in this step's one collective, as vLLM's runner does on the other ranks."""
        parallel = self._target.vllm_config.parallel_config
        num_reqs, query_len = len(batch.req_ids), batch.shape.verify_len
        return dp_utils.dispatch_cg_and_sync_dp(
            self._target,
            num_reqs=num_reqs,
            num_tokens=num_reqs * query_len,
            uniform_token_count=query_len,
            dp_size=parallel.data_parallel_size,
            dp_rank=parallel.data_parallel_rank,
            max_query_len=query_len,
            parallel_config=parallel,
        )
