"""How an optional feature takes part in a round. An engine without it has no such hook."""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import AsyncOutput

from vllm_accel.round.batch import RoundBatch
from vllm_accel.round.output import RoundOutput
from vllm_accel.round.shape import RoundShape


class RoundHook:
    """A round calls these in the order in which they stand."""

    def before_dummy_round(self, shape: RoundShape) -> None:
        """A batch of pad rows is about to be captured or timed."""

    def count_loras(self, req_ids: list[str]) -> int:
        """The `num_loras` of a new batch's shape."""
        return 0

    def admit(self, step: SchedulerOutput, batch: RoundBatch) -> RoundBatch:
        """The batch to run. Raise `OffFastPath` to leave the step to vLLM."""
        return batch

    def before_bookkeeping(self, step: SchedulerOutput) -> None:
        """The round takes `step`, and nothing has touched the cache for it yet."""

    def on_batch_loaded(self, batch: RoundBatch) -> None:
        """Called only if the batch differs from the last round's."""

    def before_target(self, step: SchedulerOutput, batch: RoundBatch) -> None:
        pass

    def after_target(self) -> None:
        pass

    def after_verify(
        self, step: SchedulerOutput, batch: RoundBatch, output: RoundOutput | AsyncOutput
    ) -> None:
        """The tokens are on their way to the host. vLLM's own sampler gives an `AsyncOutput`."""

    def after_draft(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        """The output to give the scheduler. Called with no drafter too."""
        return output
