"""Two tensor-parallel ranks under torchrun, which have a scheduler each."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.device.kit import checks, torchrun_rank
from tests.device.kit.engine import START_PATIENCE_S, Engine, Setup
from tests.device.kit.models import Models
from tests.device.kit.rank_host import FEW_GRAPHS, rank_environment
from tests.device.kit.records import Ask, Reply, prompt
from tests.device.kit.server import ROOT
from tests.device.kit.targets import Recipe
from vllm_accel.bench.server_engine import free_port

pytestmark = [pytest.mark.devices(2), pytest.mark.extended]
LAUNCHED = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
SETUP = Setup(Recipe("llama", "eagle"), k=2, arguments=FEW_GRAPHS | LAUNCHED, auto=True)
ASKS = [Ask(prompt(4), 24), Ask(prompt(7), 24)]


def test_every_rank_drafts_as_deep_as_the_first(device, log, tmp_path):
    models = Models(SETUP.recipe)
    models.save(tmp_path)
    arguments = Engine._arguments(SimpleNamespace(setup=SETUP, device=device), tmp_path)
    job = {"arguments": arguments | {"seed": 0}, "prompts": [ask.prompt for ask in ASKS]}
    (tmp_path / "job.json").write_text(json.dumps(job | {"max_tokens": ASKS[0].max_tokens}))
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += ["-m", torchrun_rank.__name__, str(tmp_path)]
    environment = os.environ | device.environment | rank_environment()
    with log.open("w") as output:
        ended = subprocess.run(
            command,
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=START_PATIENCE_S,
        )
    assert ended.returncode == 0, log.read_text()[-4000:]

    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert set(first["depths"]) == {"0", "1", "2"} and first["rounds"]["full"]
    for ask, tokens in zip(2 * ASKS, first["tokens"], strict=True):
        reply = Reply(ask, tokens)
        logits, _ = models.forward(reply)
        assert not list(checks.text_faults(reply, logits, models.tie_margin))
