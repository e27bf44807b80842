"""vLLM's `draft_model` speculator, for a device whose attention takes its lengths from the host.

That drafter also reads the token that the target has just sampled, so each of its passes ends one
token further on than an EAGLE drafter's.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import StandaloneARSpeculator

from vllm_accel.backends.base import Lengths
from vllm_accel.compilation.manager import GraphContext
from vllm_accel.worker.v2.managers import EagleDecodeGraphManager, EaglePrefillGraphManager


class DraftModelOnHostLengths(StandaloneARSpeculator):
    """It is no `AccelSpeculator`, so its engine has no fast path."""

    prefill_cudagraph_manager: EaglePrefillGraphManager
    decode_cudagraph_manager: EagleDecodeGraphManager

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, context: GraphContext
    ) -> None:
        super().__init__(vllm_config, device)
        self._target_context = context
        self._context = GraphContext(context.backend, self._lengths)

    def _lengths(self, draft_step: int) -> Lengths:
        query_lens, seq_lens = self._target_context.lengths(draft_step)
        if draft_step == 0:
            query_lens = query_lens + 1
        return Lengths(query_lens, np.minimum(seq_lens + 1, self.max_model_len))

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        # Piecewise graphs would take one for each of its layers, which the capture plan lacks.
        full = cudagraph_mode.has_full_cudagraphs() and not self.speculative_config.enforce_eager
        mode = CUDAGraphMode.FULL_DECODE_ONLY if full else CUDAGraphMode.NONE
        self.prefill_cudagraph_manager = EaglePrefillGraphManager(
            self.prefill_cudagraph_manager, mode, self._context
        )
        self.decode_cudagraph_manager = EagleDecodeGraphManager(
            self.decode_cudagraph_manager, mode, self._context, self.supports_decode_metadata_update
        )

    def capture(self) -> None:
        self._context.stream = self._target_context.stream
        super().capture()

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
        # vLLM adds the step to the bound, but does not subtract the rejected tokens.
        exact = torch.from_numpy(self._lengths(step).seq_lens - step)
        return super()._build_uniform_attn_metadata(
            batch_desc, num_reqs, num_query_per_req, exact, step, causal, dcp_local_seq_lens
        )
