"""What the scheduler and the worker tell each other, beyond what vLLM's do."""

from dataclasses import dataclass, field, fields

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from vllm_accel.scheduling.costs import CostTable


@dataclass
class TreeStep(SchedulerOutput):
    """A step whose requests have cache slots for a tree."""

    tree_nodes: int = 0


@dataclass
class TreeOutput(ModelRunnerOutput):
    tree_nodes: int = 0
    # For each request, how many drafts would have been accepted without the tree.
    chain_accepted: list[int] = field(default_factory=list)


@dataclass
class OutputWithCosts(ModelRunnerOutput):
    costs: CostTable = field(default_factory=dict)


class WithCosts(AsyncModelRunnerOutput):
    """A step's output is the only way from a worker to the scheduler, under every executor."""

    def __init__(self, output: AsyncModelRunnerOutput, costs: CostTable) -> None:
        self._output, self._costs = output, costs

    def get_output(self) -> ModelRunnerOutput:
        output = self._output.get_output()
        values = {item.name: getattr(output, item.name) for item in fields(output)}
        return OutputWithCosts(**values, costs=self._costs)

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.get_kv_connector_output()
