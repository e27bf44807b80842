"""Captures each stage of the round for each of its shapes, and replays them.

Stages are separate graphs, so their variants add up and do not multiply, the tokens can leave
before the drafts are done, and vLLM's sampler can take the place of the verify graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor

from vllm_accel.compat import replayssm as replayssm_compat
from vllm_accel.compat import worker as worker_compat
from vllm_accel.compilation.manager import GraphContext, RoleGraphManager
from vllm_accel.observability.coverage import CaptureCost, Coverage, measure_capture
from vllm_accel.round.hooks import RoundHook
from vllm_accel.round.inputs import InputStage
from vllm_accel.round.sampling import Sampling
from vllm_accel.round.shape import RoundShape
from vllm_accel.round.stages import DraftStage, VerifyStage
from vllm_accel.round.target_pass import TargetPass
from vllm_accel.round.timing import time_rounds
from vllm_accel.scheduling.costs import CostTable

# Sets up a batch of pad rows of a shape, and returns the device work to capture on it.
PrepareWork = Callable[[RoundShape], Callable[[], object]]


@dataclass(frozen=True, kw_only=True)
class ShapeDescriptor(BatchExecutionDescriptor):
    shape: RoundShape

    @classmethod
    def of(cls, shape: RoundShape) -> "ShapeDescriptor":
        return cls(CUDAGraphMode.FULL, shape.num_tokens, shape.rows, shape.verify_len, shape=shape)


class StageGraphManager(RoleGraphManager):
    def __init__(
        self,
        name: str,
        config: VllmConfig,
        device: torch.device,
        context: GraphContext,
        shapes: list[RoundShape],
    ) -> None:
        self.role, self.context = f"round {name}", context
        self._descs = {shape: ShapeDescriptor.of(shape) for shape in shapes}
        query_lens = {shape.verify_len: config.scheduler_config.max_num_seqs for shape in shapes}
        super().__init__(config, device, CUDAGraphMode.FULL, query_lens)

    def _init_candidates(self) -> None:
        self._capture_descs = {CUDAGraphMode.FULL: list(self._descs.values())}

    def capture_stage(self, prepare: PrepareWork) -> None:
        def create_forward_fn(desc: BatchExecutionDescriptor) -> Callable[[CUDAGraphMode], None]:
            assert isinstance(desc, ShapeDescriptor)
            work = prepare(desc.shape)

            def forward(_mode: CUDAGraphMode) -> None:
                work()

            return forward

        self.capture_unmeasured(create_forward_fn)

    def replay(self, shape: RoundShape) -> None:
        self.run_fullgraph(self._descs[shape])


@dataclass(kw_only=True)
class RoundGraphs:
    config: VllmConfig
    device: torch.device
    context: GraphContext
    inputs: InputStage
    target: TargetPass
    verify: VerifyStage
    draft: DraftStage | None
    hooks: Sequence[RoundHook]
    role: str = "round"
    capture_cost: CaptureCost = field(default_factory=CaptureCost)
    _inputs: StageGraphManager | None = None
    _verify: dict[Sampling, StageGraphManager] = field(default_factory=dict)
    _draft: StageGraphManager | None = None

    def capture(self) -> int:
        """Capture every stage on a batch of pad rows. Returns the bytes that this took."""
        with (
            measure_capture() as self.capture_cost,
            freeze_gc_for_cudagraph_capture(),
            worker_compat.capturable_gdn_metadata(),
            replayssm_compat.capturable_prefill_mask(),
        ):
            if self.inputs.is_captured:
                self._inputs = self._capture("inputs", self._plain_shapes(), self._inputs_work)
            for level in self.verify.verifier.levels():
                name, work = f"verify ({level.name.lower()})", partial(self._verify_work, level)
                self._verify[level] = self._capture(name, self.target.shapes(), work)
            if self.draft is not None:
                work = partial(self._draft_work, self.draft)
                self._draft = self._capture("draft", self._plain_shapes(), work)
        return self.capture_cost.num_bytes

    def _plain_shapes(self) -> list[RoundShape]:
        """Only the target and its LM head have adapters."""
        return [shape for shape in self.target.shapes() if not shape.num_loras]

    def _capture(self, name: str, shapes: list[RoundShape], work: PrepareWork) -> StageGraphManager:
        manager = StageGraphManager(name, self.config, self.device, self.context, shapes)
        manager.capture_stage(work)
        return manager

    def _reset_to_padding(self, shape: RoundShape) -> None:
        self.inputs.reset_to_padding(shape)
        for hook in self.hooks:
            hook.before_dummy_round(shape)

    def _inputs_work(self, shape: RoundShape) -> Callable[[], object]:
        self._reset_to_padding(shape)
        return partial(self.inputs.run, shape)

    def _verify_work(self, level: Sampling, shape: RoundShape) -> Callable[[], object]:
        if shape.is_tree:  # It ends by laying out the accepted paths as chains.
            self.inputs.reset_to_padding(shape.chain)
        self._reset_to_padding(shape)
        self.inputs.run(shape)
        return partial(self.verify.run, shape, level)

    def _draft_work(self, draft: DraftStage, shape: RoundShape) -> Callable[[], object]:
        self._reset_to_padding(shape.chain)
        return partial(draft.run, shape, draft.verified_batch(shape.chain))

    def replay_target(self, shape: RoundShape) -> None:
        """The target's pass, and its inputs."""
        if self._inputs is not None:
            self._inputs.replay(shape.without_loras)
        else:
            self.inputs.run(shape)
        self.target.replay(shape)

    def replay_verify(self, shape: RoundShape, level: Sampling) -> None:
        self._verify[level].replay(shape)

    def replay_draft(self, shape: RoundShape) -> None:
        if self._draft is not None:
            self._draft.replay(shape)

    def measure_costs(self) -> CostTable:
        """Time every shape. Call it before any request is loaded, so that all rows are pads."""

        def run_round(shape: RoundShape) -> None:
            self.replay_target(shape)
            self.replay_verify(shape, min(self._verify))
            self.replay_draft(shape)

        def prepare_round(shape: RoundShape) -> Callable[[], None]:
            self._reset_to_padding(shape.chain)
            return partial(run_round, shape)

        return time_rounds(self._plain_shapes(), prepare_round)

    def coverage(self) -> Coverage:
        stages = [stage for stage in (*self._verify.values(), self._inputs, self._draft) if stage]
        return replace(stages[0].coverage(), count=sum(len(stage.graphs) for stage in stages))
