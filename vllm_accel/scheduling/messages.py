"""What the scheduler and the worker tell each other, beyond what vLLM's do."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, ModelRunnerOutput

from vllm_accel.scheduling.costs import CostTable

# Lookup alone reports its trials once in this many steps.
TRIAL_STEPS = 8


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


@dataclass
class OutputWithTrials(ModelRunnerOutput):
    """By draft position: how often lookup's guess was put to the test, and how often it came."""

    tried: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)


class WithTrials(AsyncModelRunnerOutput):
    def __init__(
        self, output: AsyncModelRunnerOutput, trials: np.ndarray, wait: Callable[[], None]
    ) -> None:
        self._output, self._trials, self._wait = output, trials, wait

    def get_output(self) -> ModelRunnerOutput:
        output = self._output.get_output()
        self._wait()
        values = {item.name: getattr(output, item.name) for item in fields(output)}
        tried, accepted = self._trials.tolist()
        return OutputWithTrials(**values, tried=tried, accepted=accepted)

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self._output.get_kv_connector_output()
