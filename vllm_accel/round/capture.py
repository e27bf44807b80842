"""Captures one stage of the round for each of its shapes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_accel.compilation.manager import RoleGraphManager
from vllm_accel.round.parts import RunnerParts
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.stages import Work


@dataclass(frozen=True, kw_only=True)
class StageDescriptor(BatchExecutionDescriptor):
    shape: RoundShape

    @classmethod
    def of(cls, shape: RoundShape) -> "StageDescriptor":
        return cls(CUDAGraphMode.FULL, shape.num_tokens, shape.rows, shape.verify_len, shape=shape)


class StageGraphManager(RoleGraphManager):
    def __init__(self, name: str, parts: RunnerParts, shapes: Iterable[RoundShape]) -> None:
        self.role, self.context = f"round {name}", parts.context
        self._descs = {shape: StageDescriptor.of(shape) for shape in shapes}
        query_lens = {shape.verify_len: parts.req_states.max_num_reqs for shape in self._descs}
        super().__init__(parts.config, parts.device, CUDAGraphMode.FULL, query_lens)

    def _init_candidates(self) -> None:
        self._capture_descs = {CUDAGraphMode.FULL: list(self._descs.values())}

    def capture_stage(self, stage: Callable[[RoundShape], Work]) -> "StageGraphManager":
        def create_forward_fn(desc: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            assert isinstance(desc, StageDescriptor)
            work = stage(desc.shape)

            def forward(_mode: CUDAGraphMode) -> None:
                work()

            return forward

        self.capture_unmeasured(create_forward_fn)
        return self

    def has(self, shape: RoundShape) -> bool:
        return shape in self._descs

    def replay(self, shape: RoundShape) -> None:
        self.run_fullgraph(self._descs[shape])
