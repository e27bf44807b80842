"""A round drives a KV connector as vLLM's own step does. Its graphs are stand-ins here."""

import inspect
import re
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.kv_connector import KVConnector
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_accel.observability.counters import StepCounters
from vllm_accel.round.batch import RoundBatch
from vllm_accel.round.round import Round
from vllm_accel.round.sampling import Sampling
from vllm_accel.round.shape import RoundShape
from vllm_accel.worker.v2.hooks import ConnectorHook
from vllm_accel.worker.v2.model_runner import AccelModelRunner

BATCH = RoundBatch(
    num_scheduled_tokens={"a": 3},
    next_depth=2,
    req_ids=["a"],
    idx_mapping=np.array([0]),
    num_drafts=np.array([2]),
    shape=RoundShape.of_chain(1, 3),
    allowed_nodes=0,
    drafted_nodes=0,
    level=Sampling.RAW,
    num_logprobs=None,
    has_grammar=False,
    eager_sampler_reason=None,
)


@pytest.fixture(autouse=True)
def unpinned_memory():
    with patch("vllm_accel.round.output.PIN_MEMORY", False):
        yield


class Engine:
    """Our runner and round. `calls` names what reaches the connector, the graphs and events."""

    def __init__(self, requires_step_completion=False):
        self.calls, self.events = [], 0
        self.connector = MagicMock(KVConnector, requires_step_completion=requires_step_completion)
        for name in re.findall(r"def (\w+)", inspect.getsource(KVConnector)):
            self._note(self.connector, name)
        self.connector.transfer_results_taker.return_value = lambda _: self.calls.append("take")
        self.connector.add_kv_checksums.side_effect = self._with_checksums
        graphs, planner = MagicMock(), MagicMock()
        for name in ("replay_target", "replay_verify", "replay_draft"):
            self._note(graphs, name)
        planner.plan.return_value = BATCH
        runner = self.runner = AccelModelRunner.__new__(AccelModelRunner)
        runner.counters, runner.kv_connector = StepCounters(), self.connector
        runner.accel_speculator, runner._costs_unsent = None, False
        runner.round = Round(
            config=MagicMock(
                max_concurrent_batches=1, **{"observability_config.cudagraph_metrics": False}
            ),
            planner=planner,
            graphs=graphs,
            eager_sampling=None,
            hooks=[ConnectorHook(self.connector, graphs.inputs, stream=None, drafts=True)],
            buffers=MagicMock(packed_output=torch.zeros(2, 8, dtype=torch.int32)),
            draft_tokens_handler=MagicMock(),
            stream=None,
            counters=runner.counters,
        )

    def _note(self, owner, name):
        method = getattr(owner, name)
        method.side_effect = lambda *_, **__: self.calls.append(name) or method.return_value

    def _with_checksums(self, output):
        self.calls.append("add_kv_checksums")
        return SimpleNamespace(get_output=output.get_output, has_checksums=True)

    def _event(self, blocking):
        self.events += 1
        name = f"event {self.events}"
        return SimpleNamespace(
            record=lambda _: self.calls.append(f"record {name}"),
            synchronize=lambda: self.calls.append(f"await {name}"),
            query=lambda: False,
        )

    def _bookkeeping(self, step):
        self.runner.kv_connector.handle_preemptions(step)  # as vLLM's does, but it must be muted
        self.calls.append("bookkeeping")

    def step(self):
        step = SchedulerOutput.make_empty()
        step.total_num_scheduled_tokens = 3
        self.calls.clear()
        with (
            patch.object(GPUModelRunner, "execute_model", self._bookkeeping),
            patch.object(torch, "Event", self._event),
        ):
            self.runner.execute_model(step)
            return self.runner.sample_tokens(None)


def test_the_connector_is_called_in_vllms_order():
    source = inspect.getsource(GPUModelRunner.execute_model)
    source += inspect.getsource(GPUModelRunner.sample_tokens).partition("Last rank: sample")[2]
    # A step with no tokens returns before the forward pass.
    source = re.sub(r"no_forward\(.*?add_kv_checksums\(", "", source, flags=re.DOTALL)
    theirs = list(dict.fromkeys(re.findall(r"kv_connector\.(\w+)\(", source)))
    engine = Engine()
    engine.step()
    assert [call for call in engine.calls if hasattr(KVConnector, call)] == theirs


def test_pending_saves_are_drained_before_anything_overwrites_their_blocks():
    engine = Engine()
    engine.step()
    assert engine.calls[:2] == ["handle_preemptions", "bookkeeping"]
    engine.step()  # A steady round skips the bookkeeping, but writes the cache all the same.
    assert engine.calls[:3] == ["handle_preemptions", "pre_forward", "replay_target"]


@pytest.mark.parametrize("required", [False, True])
def test_the_output_waits_for_the_drafter_only_if_the_connector_requires_it(required):
    engine = Engine(requires_step_completion=required)
    output = engine.step()
    after_draft = engine.calls[engine.calls.index("replay_draft") :]
    events = [call.removeprefix("record ") for call in after_draft if call.startswith("record")]
    engine.calls.clear()
    output.get_output()
    assert any(f"await {event}" in engine.calls for event in events) == required
    assert engine.calls[-1] == "take"


def test_the_scheduler_gets_the_output_that_waits_for_the_checksums():
    engine = Engine()
    output = engine.step()
    assert output.has_checksums
    assert output.get_output().kv_connector_output is engine.connector.post_forward.return_value
