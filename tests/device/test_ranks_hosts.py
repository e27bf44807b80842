"""A mixture of experts on two data-parallel ranks, the second of which is a `--headless` node.

Both "hosts" are this machine. Each sees one device of its own, and they meet over TCP.
"""

import os
import signal
from contextlib import suppress

import httpx
import psutil
import pytest

from tests.device.kit import loopback
from tests.device.kit.checks import PIECEWISE, ROUND
from tests.device.kit.engine import Setup
from tests.device.kit.latent import LatentModels
from tests.device.kit.rank_host import FEW_GRAPHS
from tests.device.kit.rank_server import EXIT_PATIENCE_S, RanksServer
from tests.device.kit.records import Ask, Reply, prompt
from tests.device.kit.targets import Recipe
from vllm_accel.bench.server_engine import free_port

pytestmark = [pytest.mark.extended, pytest.mark.only_on("simulator")]
ARGUMENTS = FEW_GRAPHS | {"max_model_len": 256, "dtype": "float16", "dp_sync_interval": 4}
ARGUMENTS |= {
    "data_parallel_size": 2,
    "data_parallel_size_local": 1,
    "enable_expert_parallel": True,
}
SETUP = Setup(Recipe("deepseek_v32", "mtp"), 2, ARGUMENTS)


class ENGINE(RanksServer):
    models_class = LatentModels

    def __init__(self, setup, device, folder, log):
        super().__init__(setup, device, folder, log)
        self.node = RanksServer(setup, device, folder, log.with_stem(f"{log.stem}_node"))
        meeting = ["--data-parallel-address=127.0.0.1", f"--data-parallel-rpc-port={free_port()}"]
        self._command += meeting
        self.node._command.remove("--api-server-count=1")
        self.node._command += [*meeting, "--headless", "--data-parallel-start-rank=1"]
        self.environment |= loopback.environment(folder) | {"ASCEND_RT_VISIBLE_DEVICES": "2"}

    def start(self):
        self.models = self.models_class(self.setup.recipe)
        self.models.save(self._folder)
        node_environment = self.environment | {"ASCEND_RT_VISIBLE_DEVICES": "5"}
        self.stack.enter_context(self.node.launched(**node_environment))
        self.stack.enter_context(self.running(**self.environment))


def test_each_host_decodes_beside_the_others_prompt_or_idleness(engine):
    run = engine.check([Ask(prompt(21), 12)], places=[1])
    assert run.acceptance > 0
    assert [seen.device for seen in run.notes["ranks"]] == [0, 0]
    asks = [Ask(prompt(4), 24), Ask(prompt(57), 8, start=3)]
    engine.check(asks, steady=[ROUND, PIECEWISE | {"draft_decode": "full"}], places=[0, 1])


def test_the_server_ends_when_the_other_host_dies(engine):
    processes = [engine.process, *engine.process.children(recursive=True)]
    reply = Reply(Ask(prompt(4), engine.max_model_len - 4))
    chunks = engine._stream(reply, "ask0", 0)
    next(chunks), next(chunks)
    os.killpg(engine.node.process.pid, signal.SIGKILL)
    with suppress(AssertionError, httpx.RemoteProtocolError, httpx.ReadError):
        list(chunks)
    assert reply.finish_reason in (None, "abort", "error")
    _, left = psutil.wait_procs(processes, EXIT_PATIENCE_S)
    assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE], engine.tail()
    assert engine.process.returncode != 0
