"""What the scheduler and the worker tell each other, beyond what vLLM's do."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from vllm_accel.scheduling.costs import CostTable
from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape

# Lookup alone reports its trials once in this many steps.
TRIAL_STEPS = 8


@dataclass
class TreeStep(SchedulerOutput):
    """A step whose requests have cache slots for a tree."""

    tree: DraftShape = NO_DRAFTS


def draft_shape_of(step: SchedulerOutput) -> DraftShape:
    """What `step` may draft for the next one. The worker may draft a tree's chain alone."""
    if isinstance(step, TreeStep):
        return step.tree
    return DraftShape.chain(step.num_spec_tokens_to_schedule)


@dataclass
class Measurements:
    """What the depth policy learns from a step, besides its tokens. Any part may be empty."""

    # The seconds for which the host waited for a round's tokens: exactly 0 if they were ready,
    # and None if the step was not replayed whole.
    waited: float | None = None
    # The requests of such a round, padding included.
    rows: int = 0
    # The trees that were verified, and for each request how many drafts would have been accepted
    # without the tree.
    tree: DraftShape | None = None
    chain_accepted: list[int] = field(default_factory=list)
    # By draft position: how often lookup's guess was put to the test, and how often it came.
    tried: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    # The table from start-up, which goes with the first step.
    costs: CostTable = field(default_factory=dict)


@dataclass
class MeasuredOutput(ModelRunnerOutput):
    """A step's output is the only way from a worker to the scheduler, under every executor."""

    measurements: Measurements = field(default_factory=Measurements)


def measurements_of(output: ModelRunnerOutput) -> Measurements:
    return output.measurements if isinstance(output, MeasuredOutput) else Measurements()


class WithMeasurements(AsyncModelRunnerOutput):
    """Calls `add` once the step's tokens are on the host."""

    def __init__(self, output: AsyncModelRunnerOutput, add: Callable[[Measurements], None]) -> None:
        self._output, self._add = output, add
        self.copy_event = getattr(output, "copy_event", None)  # The engine core polls it.

    def get_output(self) -> ModelRunnerOutput:
        output = self._output.get_output()
        if not isinstance(output, MeasuredOutput):
            values = {item.name: getattr(output, item.name) for item in fields(output)}
            output = MeasuredOutput(**values)
        self._add(output.measurements)
        return output

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.get_kv_connector_output()
