"""vLLM's speculators that draft blocks, on our graph manager, with the lean drafter and lookup."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.states import RequestState

from vllm_accel.backends.base import block_step
from vllm_accel.backends.low_precision import LowPrecisionMatmul
from vllm_accel.compat.drafters import project_context_with_layers
from vllm_accel.compilation.manager import GraphContext
from vllm_accel.config.options import draft_depths
from vllm_accel.drafters.base import VerifiedBatch
from vllm_accel.drafters.candidates import top_pairs
from vllm_accel.drafters.lean import lm_head
from vllm_accel.drafters.lean.greedy_head import GreedyHead, markov_unsupported_reason
from vllm_accel.drafters.tree.one_pass import BlockGrower
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.observability.counters import StepCounters
from vllm_accel.worker.v2.spec_decode.block.manager import BlockGraphManager
from vllm_accel.worker.v2.spec_decode.with_model import ModelSpeculator


def _with_index_minus_one(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros like `tensor`, with room before their start. Four elements keep them aligned."""
    return tensor.new_zeros(4 + len(tensor))[4:]


class AccelDFlashSpeculator(ModelSpeculator, DFlashSpeculator):
    """Drafts a whole block in one pass. Implements `BlockDrafter`."""

    model: Any
    query_cudagraph_manager: BlockGraphManager
    temperature: torch.Tensor
    seeds: torch.Tensor
    num_speculative_steps: int
    num_query_per_req: int

    def __init__(
        self,
        vllm_config: VllmConfig,
        device: torch.device,
        req_states: RequestState,
        context: GraphContext,
        counters: StepCounters,
    ) -> None:
        self._max_depth: int = vllm_config.num_speculative_tokens
        super().__init__(vllm_config, device, req_states, context, counters)
        # vLLM's input kernel copies each row's settings by its index, a pad row's too.
        self.temperature = _with_index_minus_one(self.temperature)
        self.seeds = _with_index_minus_one(self.seeds)
        # 1 if a block's first token, the last sampled one, gives no draft. Otherwise 0.
        self._anchor_tokens = self.num_query_per_req - self._max_depth
        # By depth, the attributes with which vLLM's code drafts a block of that many tokens.
        self._layouts = {self._max_depth: self._layout(self._max_depth)}

    def _layout(self, depth: int) -> dict[str, Any]:
        columns = torch.arange(depth, dtype=torch.int32, device=self.device)
        return {
            "num_speculative_steps": depth,
            "num_query_per_req": depth + self._anchor_tokens,
            "draft_tokens": self.draft_tokens[:, :depth],
            "sample_col": columns.repeat(self.max_num_reqs),
        }

    @contextmanager
    def _at_depth(self, depth: int) -> Iterator[None]:
        """Draft blocks of `depth` tokens, which cost less than full ones, if it has a layout."""
        before = self._layouts[self.num_speculative_steps]
        self.__dict__.update(self._layouts.get(depth, before))
        try:
            yield
        finally:
            self.__dict__.update(before)

    def load_model(self, target_model: nn.Module) -> None:
        super().load_model(target_model)
        if not self.context.backend.capabilities.known_to_vllm:
            project_context_with_layers(self.model.model)
        if self._has_plain_model():
            depths = [depth for depth in draft_depths(self.vllm_config) if depth > 0]
            self._layouts |= {depth: self._layout(depth) for depth in depths}

    def _has_plain_model(self) -> bool:
        """Whether it is vLLM's Qwen3 drafter. Others have kernels that are built for one depth."""
        from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM
        from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM

        return type(self.model) in (DFlashQwen3ForCausalLM, Qwen3DSparkForCausalLM)

    def _not_lean_reason(self) -> str | None:
        return super()._not_lean_reason() if self._has_plain_model() else type(self.model).__name__

    def _original_head_reason(self, matmul: type[LowPrecisionMatmul]) -> str | None:
        if self.use_draft_logits or self.enable_adaptive_verification:
            return "its exact logits are needed"
        hidden_size, vocab_size = self.model.config.hidden_size, self.req_states.vocab_size
        return lm_head.unsupported_reason(self.model, hidden_size, vocab_size, matmul)

    def _copy_head(self, matmul: type[LowPrecisionMatmul]) -> GreedyHead:
        shard = lm_head.Shard(self.model, self.req_states.vocab_size)
        self.greedy_head = GreedyHead(shard, matmul, self._markov_head())
        return self.greedy_head

    def _markov_head(self) -> nn.Module | None:
        """DFlash has none, and one of rank 0 adds nothing."""
        head = getattr(self.model.model, "markov_head", None)
        return head if head is not None and head.markov_w1.embedding_dim > 0 else None

    def no_trees_reason(self) -> str | None:
        return None if self._has_plain_model() else "this kind of drafter"

    def _can_capture_model(self) -> bool:
        return self._has_plain_model()

    def fallback_reason(self) -> str | None:
        if not self._can_capture_model():
            return f"block drafter {type(self.model).__name__}"
        return None if self.query_cudagraph_manager.graphs else "no full graphs for the drafter"

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        stock, eager = self.query_cudagraph_manager, self.speculative_config.enforce_eager
        self.query_cudagraph_manager = BlockGraphManager(
            stock,
            CUDAGraphMode.NONE if eager else stock.cudagraph_mode,
            self.context,
            depths={depth + self._anchor_tokens: depth for depth in self._layouts},
            at_depth=self._at_depth,
        )

    def draft(self, verified: VerifiedBatch, depth: int) -> torch.Tensor:
        if self.draft_logits is not None:
            self.temperature.copy_(verified.temperature)
            self.seeds.copy_(verified.seeds)
        verified = replace(verified, temperature=self.temperature, seeds=self.seeds)
        return super().draft(verified, depth)

    def _propose(self, verified: VerifiedBatch, depth: int, **options: Any) -> torch.Tensor:
        with self._at_depth(depth):
            super()._propose(verified, depth, **options)
        return self.draft_tokens[: verified.batch.num_reqs]  # with all k columns

    def _tree_grower(self, pool: NodePool) -> BlockGrower:
        return BlockGrower(self, pool)

    def block_candidates(self, verified: VerifiedBatch) -> torch.Tensor:
        candidates = self._recorder.record(partial(self.draft, verified, self._max_depth))
        return candidates.unflatten(0, (-1, self._max_depth))

    def _candidates(self, hidden_states: torch.Tensor) -> torch.Tensor:
        if head := self._lean_head(len(hidden_states)):
            return head.top_pairs(self.to_head_dtype(hidden_states))
        return top_pairs(self.compute_draft_logits(hidden_states, 0))

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        # A step may verify deeper than it drafts.
        return min(num_reqs * (self._max_depth + 1), self.max_num_tokens)

    def _prepare_graph_replay(
        self,
        input_batch: InputBatch,
        num_graph_reqs: int,
        last_hidden_states: torch.Tensor,
        aux_hidden_states: list[torch.Tensor] | None,
        num_rejected: torch.Tensor,
        dummy_run: bool,
    ) -> None:
        self.counters.step(BlockGraphManager.role, CUDAGraphMode.FULL)
        super()._prepare_graph_replay(
            input_batch,
            num_graph_reqs,
            last_hidden_states,
            aux_hidden_states,
            num_rejected,
            dummy_run,
        )

    def _build_uniform_attn_metadata(
        self,
        batch_desc: BatchExecutionDescriptor,
        num_reqs: int,
        num_query_per_req: int,
        seq_lens_cpu_upper_bound: torch.Tensor,
        step: int,
        causal: bool | Mapping[int, bool] = True,
        dcp_local_seq_lens: torch.Tensor | None = None,
    ) -> dict[str, Any] | None:
        if batch_desc.cg_mode != CUDAGraphMode.FULL:
            self.counters.step(BlockGraphManager.role, batch_desc.cg_mode)
        if self.context.backend.capabilities.host_lengths:
            # vLLM adds the block to this, but does not subtract the rejected tokens.
            exact = self.context.lengths(block_step(num_query_per_req)).seq_lens
            seq_lens_cpu_upper_bound = torch.from_numpy(exact - step)
        return super()._build_uniform_attn_metadata(
            batch_desc,
            num_reqs,
            num_query_per_req,
            seq_lens_cpu_upper_bound,
            step,
            causal,
            dcp_local_seq_lens,
        )

    def sample_draft(
        self,
        hidden_states: torch.Tensor,
        sample_src_positions: torch.Tensor,
        idx_mapping: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        draft_step: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> torch.Tensor:
        if self._recorder.active:
            return self._recorder.keep(self._candidates(hidden_states))[:, 0, 1].long()
        if head := self._lean_head(len(hidden_states)):
            return head.best_tokens(self.to_head_dtype(hidden_states))
        return super().sample_draft(
            hidden_states,
            sample_src_positions,
            idx_mapping,
            temperature,
            seeds,
            draft_step,
            draft_logits,
            spec_step_idx,
            num_steps,
        )


class AccelDFlash2Speculator(AccelDFlashSpeculator, DFlash2Speculator):
    """Its kernels are built for whole blocks, so a shallower step verifies the start of one."""

    def _can_capture_model(self) -> bool:
        from vllm.model_executor.models.qwen3_dflash2 import DFlash2Qwen3ForCausalLM

        return type(self.model) is DFlash2Qwen3ForCausalLM


class AccelDSparkSpeculator(AccelDFlashSpeculator, DSparkSpeculator):
    """DFlash with a Markov head, through which each draft depends on the one before."""

    def _layout(self, depth: int) -> dict[str, Any]:
        rows = torch.arange(self.max_num_reqs, device=self.device)
        return super()._layout(depth) | {"_anchor_idx": rows * (depth + self._anchor_tokens)}

    def no_trees_reason(self) -> str | None:
        return "this kind of drafter"  # A block's candidates ignore the Markov head.

    def _original_head_reason(self, matmul: type[LowPrecisionMatmul]) -> str | None:
        if self._draft_topk:
            return "dspark_draft_topk is set"
        reason, markov_head = super()._original_head_reason(matmul), self._markov_head()
        if reason is None and markov_head is not None:
            return markov_unsupported_reason(markov_head, matmul)
        return reason

    def _sample_sequential(self, num_reqs: int, head_hidden: torch.Tensor) -> None:
        num_drafts = num_reqs * self.num_speculative_steps
        if (head := self._lean_head(num_drafts)) is None:
            super()._sample_sequential(num_reqs, head_hidden)
            return
        head.best_chain(
            head_hidden[self.sample_indices[:num_drafts]],
            self.input_buffers.input_ids[self._anchor_idx[:num_reqs]],
            self.draft_tokens[:num_reqs],
        )
