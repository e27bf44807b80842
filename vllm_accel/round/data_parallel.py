"""Data-parallel ranks of an MoE model must pad every pass alike, on or off the fast path."""

from dataclasses import replace

import torch
from vllm.config import ParallelConfig
from vllm.v1.worker.gpu import dp_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
from vllm.v1.worker.gpu.dp_utils import DPSyncState

from vllm_accel.round.batch import RoundBatch
from vllm_accel.round.shape import RoundShape
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator

Agreement = tuple[BatchExecutionDescriptor, DPSyncState | None]


def sync_state_of(shape: RoundShape, parallel: ParallelConfig) -> DPSyncState | None:
    """What the ranks have agreed on whenever this rank replays `shape`."""
    if parallel.data_parallel_size == 1:
        return None
    tokens = [shape.num_tokens] * parallel.data_parallel_size
    return DPSyncState(
        num_tokens_across_dp=torch.tensor(tokens, dtype=torch.int32, device="cpu"),
        uniform_token_count=shape.verify_len,
        max_query_len=shape.verify_len,
        eager=False,
        num_reqs=shape.rows,
    )


def agree(manager: CudaGraphManager, batch: RoundBatch) -> Agreement:
    """Take part in this step's one collective, as vLLM's runner does on the other ranks."""
    parallel, num_reqs, shape = manager.vllm_config.parallel_config, len(batch.req_ids), batch.shape
    agreement: Agreement = dp_utils.dispatch_cg_and_sync_dp(
        *(manager, num_reqs, num_reqs * shape.verify_len, shape.verify_len),
        *(parallel.data_parallel_size, parallel.data_parallel_rank),
        max_query_len=shape.verify_len,
        parallel_config=parallel,
    )
    return agreement


def padded_as_agreed(
    batch: RoundBatch, agreement: Agreement, drafter: AccelSpeculator | None
) -> RoundBatch | str:
    """`batch` with the ranks' padding, or the reason that it leaves the fast path."""
    (desc, sync_state), shape = agreement, batch.shape
    if sync_state is None or desc.uniform_token_count != shape.verify_len:
        return "another data-parallel rank is not decoding"
    # An idle rank drafts through its managers, whose padding may differ from the target's.
    if (
        drafter
        and shape.draft_depth > 1
        and drafter.padded_rows(sync_state.num_reqs) not in (None, desc.num_reqs)
    ):
        return "data-parallel ranks pad their drafts differently"
    if desc.num_reqs == shape.rows:
        return batch
    assert desc.num_reqs is not None  # only a piecewise graph has no rows
    return replace(batch, shape=replace(shape, rows=desc.num_reqs))
