"""The device work that follows the target's pass, as functions of a shape for graphs to capture."""

from dataclasses import dataclass

import torch
from vllm.config import ParallelConfig
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import post_update
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.sample.states import SamplingStates
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states
from vllm.v1.worker.gpu.states import RequestState
from vllm.v1.worker.workspace import use_workspace_lane

from vllm_accel.drafters.base import Drafter, VerifiedBatch
from vllm_accel.round.buffers import CHAIN_ACCEPTED, RoundBuffers
from vllm_accel.round.inputs import InputStage
from vllm_accel.round.kernels import pack_output, store_drafts
from vllm_accel.round.sampling import Sampling
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.target_pass import TargetPass
from vllm_accel.round.trees import Trees
from vllm_accel.round.verify import Verifier


@dataclass(kw_only=True)
class VerifyStage:
    target: TargetPass
    verifier: Verifier
    sampler: Sampler
    req_states: RequestState
    model_state: DefaultModelState
    trees: Trees | None
    inputs: InputStage
    buffers: RoundBuffers

    def run(self, shape: RoundShape, level: Sampling) -> None:
        sampled, counts = self.verifier(shape, level)
        if self.trees and shape.is_tree:
            # From here on the batch is one of chains, each of which begins with the accepted path.
            hidden_states, aux_hidden_states = self.target.outputs(shape.num_tokens)
            slot_mappings = self.inputs.block_tables.slot_mappings
            self.trees.verifier.move_paths(
                shape, slot_mappings, aux_hidden_states or [hidden_states]
            )
            self.inputs.run(shape.chain)
            chain_accepted = self.trees.storage.chain_accepted[: shape.rows]
            self.buffers.packed_output[: shape.rows, CHAIN_ACCEPTED].copy_(chain_accepted)
        self.commit(shape.chain, sampled, counts)

    def commit(self, shape: RoundShape, sampled: torch.Tensor, counts: torch.Tensor) -> None:
        """Add the first `counts` tokens of each row to its request."""
        batch, states = self.inputs.input_batch(shape), self.req_states
        pack_output(sampled, counts, self.buffers)
        num_sampled = self.buffers.num_sampled[: shape.rows]
        num_computed = states.num_computed_tokens.gpu
        post_update(
            batch.idx_mapping,
            num_computed,
            states.last_sampled_tokens,
            self.sampler.penalties_state.output_bin_counts,
            sampled,
            num_sampled,
            self.buffers.num_rejected[: shape.rows],
            batch.query_start_loc,
            states.all_token_ids.gpu,
            states.total_len.gpu,
            None,  # Only an earlier pipeline stage receives drafts here.
            states.draft_tokens,
        )
        self.model_state.postprocess_state(batch.idx_mapping, num_sampled, num_computed)


@dataclass(kw_only=True)
class DraftStage:
    """Its shapes are those of the round that it drafts for. What it follows is always chains."""

    drafter: Drafter
    workspace_lane: int
    target: TargetPass
    target_model: torch.nn.Module
    parallel_config: ParallelConfig
    req_states: RequestState
    sampling_states: SamplingStates
    trees: Trees | None
    inputs: InputStage
    buffers: RoundBuffers

    def verified_batch(self, shape: RoundShape) -> VerifiedBatch:
        """Views of what the earlier stages write for any batch of `shape`."""
        buffers, states = self.buffers, self.sampling_states
        # Draft prefill reads the target's metadata, which lives in the builders' own buffers.
        attn_metadata, slot_mappings = self.inputs.run(shape)
        hidden_states, aux_hidden_states = self.target.outputs(shape.num_tokens)
        return VerifiedBatch(
            batch=self.inputs.input_batch(shape),
            attn_metadata=attn_metadata,
            slot_mappings=build_slot_mappings_by_layer(slot_mappings, self.inputs.kv_cache_config),
            hidden_states=get_drafter_hidden_states(self.target_model, hidden_states),
            aux_hidden_states=aux_hidden_states,
            num_sampled=buffers.num_sampled[: shape.rows],
            num_rejected=buffers.num_rejected[: shape.rows],
            num_wrong=buffers.num_wrong[: shape.rows],
            last_sampled=self.req_states.last_sampled_tokens,
            next_prefill_tokens=buffers.next_prefill_tokens,
            temperature=buffers.settings[states.draft_temperature],
            seeds=buffers.settings[states.seeds],
            dp_sync_state=self._sync_state(shape),
        )

    def _sync_state(self, shape: RoundShape) -> DPSyncState | None:
        """What data-parallel ranks have agreed on whenever this rank replays `shape`."""
        ranks = self.parallel_config.data_parallel_size
        if ranks == 1:
            return None
        return DPSyncState(
            num_tokens_across_dp=torch.full(
                (ranks,), shape.num_tokens, dtype=torch.int32, device="cpu"
            ),
            uniform_token_count=shape.verify_len,
            max_query_len=shape.verify_len,
            eager=False,
            num_reqs=shape.rows,
        )

    def run(self, shape: RoundShape, verified: VerifiedBatch) -> None:
        with use_workspace_lane(self.workspace_lane):
            if self.trees and shape.is_tree:
                drafts = self.trees.drafter.draft(verified, shape.drafts.nodes)
            else:
                drafts = self.drafter.draft(verified, shape.drafts.depth)
        store_drafts(drafts, shape.drafts.depth, verified.batch.idx_mapping, self.req_states)
