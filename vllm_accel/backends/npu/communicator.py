"""vLLM's collectives over HCCL, through torch_npu's process group.

That group orders a collective by events and never makes the host wait, so graphs capture it.
Only all-reduce, all-gather and reduce-scatter of equal parts are used.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.xpu_communicator import XpuCommunicator


class NpuCommunicator(XpuCommunicator):
    """vLLM captures graphs only under its CUDA communicator or this one, which is plain torch."""

    def __init__(
        self,
        cpu_group: dist.ProcessGroup,
        device: torch.device | None = None,
        device_group: dist.ProcessGroup | None = None,
        unique_name: str = "",
        use_all2all: bool = False,
    ) -> None:
        # Given `use_all2all`, it would log that this is an XPU.
        super().__init__(cpu_group, device, device_group, unique_name)
        self.use_all2all = use_all2all and self.is_ep_communicator
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        """In place, as on vLLM's CPU platform. That saves two copies in every layer."""
        summed = input_.contiguous()
        dist.all_reduce(summed, group=self.device_group)
        return summed

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return super().all_gather(input_.contiguous(), dim)

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> Any:
        """Data-parallel ranks differ in their `sizes` only in eager steps. Those are padded."""
        assert dim == 0, "vLLM gathers tokens only"
        if isinstance(input_, list):
            return [self.all_gatherv(each, dim, sizes) for each in input_]
        if sizes is None or len(set(sizes)) == 1:
            return self.all_gather(input_, dim)
        padded = input_.new_zeros(max(sizes), *input_.shape[1:])
        padded[: len(input_)] = input_
        parts = self.all_gather(padded, dim).chunk(self.world_size)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        if sizes is None or len(set(sizes)) == 1:
            return self.reduce_scatter(input_, dim)
        assert dim == 0, "vLLM scatters tokens only"
        padded = pad_sequence(list(input_.split(sizes)), batch_first=True).flatten(0, 1)
        return self.reduce_scatter(padded, dim)[: sizes[self.rank_in_group]]
