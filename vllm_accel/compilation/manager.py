"""Capture and replay, shared by every graph manager."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    CreateForwardFn,
    CudaGraphManager,
)

from vllm_accel.backends.base import DeviceBackend, GraphParameters, LengthSource
from vllm_accel.compilation.sizes import DOWNGRADE_HINT, plan_downgrade
from vllm_accel.observability.coverage import CaptureCost, Coverage, measure_capture
from vllm_accel.observability.startup import note_downgrade


@dataclass
class GraphContext:
    """What the managers of one runner share."""

    backend: DeviceBackend
    lengths: LengthSource
    # The allocator reuses a pool's blocks only on the stream that freed them, so one
    # capture stream makes all roles share one set of activations.
    stream: torch.cuda.Stream | None = None


class RoleGraphManager(CudaGraphManager):
    """Owns the graph parameters of one role, keyed by the whole batch descriptor.

    Listed after a stock manager in the bases, it sees each of its captures and replays.
    """

    role: str
    context: GraphContext
    capture_cost = CaptureCost()
    _capture_descs: dict[CUDAGraphMode, list[BatchExecutionDescriptor]]

    @cached_property
    def parameters(self) -> GraphParameters:
        return self.context.backend.new_graph_parameters()

    def capture(
        self,
        create_forward_fn: CreateForwardFn,
        progress_bar_desc: str = "",
        stream: torch.cuda.Stream | None = None,
    ) -> None:
        if cause := plan_downgrade(self.vllm_config):
            note_downgrade(cause, DOWNGRADE_HINT)
        with measure_capture() as self.capture_cost:
            self.capture_unmeasured(create_forward_fn, stream)

    def capture_unmeasured(
        self, create_forward_fn: CreateForwardFn, stream: torch.cuda.Stream | None = None
    ) -> None:
        """For a caller that measures several captures as one. Measuring empties the cache."""

        def create_recording_fn(desc: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            forward = create_forward_fn(desc)

            def record(mode: CUDAGraphMode) -> None:
                if mode != CUDAGraphMode.FULL:
                    return forward(mode)
                with self.parameters.recording(desc):
                    forward(mode)

            return record

        title = f"Capturing {self.role} graphs"
        super().capture(create_recording_fn, title, stream or self.context.stream)
        self.context.stream = self.capture_stream

    def run_fullgraph(self, desc: BatchExecutionDescriptor) -> Any:
        self.parameters.replay(desc, partial(super().run_fullgraph, desc), self.context.lengths)

    def decode_shapes(self) -> list[BatchExecutionDescriptor]:
        """The uniform decode batches that have a full graph, widest first."""
        full = self._capture_descs.get(CUDAGraphMode.FULL, [])
        return [desc for desc in full if desc.uniform_token_count is not None]

    def coverage(self) -> Coverage:
        descs = [desc for descs in self._capture_descs.values() for desc in descs]
        return Coverage(
            mode=self.cudagraph_mode.name,
            count=len(descs),
            max_requests=max((d.num_reqs or 0 for d in self.decode_shapes() or descs), default=0),
            max_tokens=max((desc.num_tokens for desc in descs), default=0),
        )
