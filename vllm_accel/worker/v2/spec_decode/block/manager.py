"""The graphs of a block drafter's pass, for steps off the fast path."""

from collections.abc import Iterable

from vllm.config import CUDAGraphMode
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
        block_lens: Iterable[int],
        context: GraphContext,
    ) -> None:
        query_lens = dict.fromkeys(block_lens, stock.max_num_reqs)
        super().__init__(stock.vllm_config, stock.device, mode, query_lens)
        self.context = context
