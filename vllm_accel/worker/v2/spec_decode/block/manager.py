"""The graphs of a block drafter's pass, for steps off the fast path."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CreateForwardFn
from vllm.v1.worker.gpu.spec_decode.dflash.cudagraph import DFlashCudaGraphManager

from vllm_accel.compilation.manager import GraphContext, RoleGraphManager


# vLLM's manager gives `capture` other parameters than its base class does.
class BlockGraphManager(DFlashCudaGraphManager, RoleGraphManager):  # type: ignore[misc]
    """One graph for each batch size and each length of block."""

    role = "draft_decode"

    def __init__(
        self,
        stock: DFlashCudaGraphManager,
        mode: CUDAGraphMode,
        context: GraphContext,
        depths: Mapping[int, int],
        at_depth: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        """`depths` has the drafts of each length of block. `at_depth` lays the speculator out."""
        query_lens = dict.fromkeys(depths, stock.max_num_reqs)
        super().__init__(stock.vllm_config, stock.device, mode, query_lens)
        self.context, self._depths, self._at_depth = context, depths, at_depth

    def capture_unmeasured(
        self, create_forward_fn: CreateForwardFn, stream: torch.cuda.Stream | None = None
    ) -> None:
        def create(desc: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            assert desc.uniform_token_count is not None
            forward, depth = create_forward_fn(desc), self._depths[desc.uniform_token_count]

            def forward_at_depth(mode: CUDAGraphMode) -> None:
                with self._at_depth(depth):
                    forward(mode)

            return forward_at_depth

        super().capture_unmeasured(create, stream)
