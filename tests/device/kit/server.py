"""A live `vllm serve` on loopback, with `method: auto` and a cache too small for a full batch."""

import json
import os
import re
import signal
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.device.kit import doctor
from tests.device.kit.engine import START_PATIENCE_S
from vllm_accel.bench.server_engine import free_port

ROOT = Path(__file__).parents[3]
# `warn` keeps the server alive, so that one run lists every kernel that compiles late.
JIT_MONITOR = os.getenv("VLLM_ACCEL_TEST_JIT_MONITOR", "error")
# Saves a second import of vLLM. Only a simulated device survives it.
FORK = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


@dataclass(frozen=True)
class Limits:
    max_num_seqs: int
    max_model_len: int
    max_num_batched_tokens: int
    cache_tokens: int
    ceiling: int  # of the depth


class Server:
    def __init__(
        self,
        device,
        log,
        model,
        head,
        limits,
        *flags,
        profile_memory=False,
        warm_up=True,
        trees=False,
    ):
        self.device, self.log, self.model, self.limits = device, log, str(model), limits
        self.block_size = 128 if device.kind == "npu" else 64
        self.blocks = limits.cache_tokens // self.block_size
        self.tree_sizes = [15] if trees else []  # This size fits every batch that has trees.
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        fresh = {"Connection": "close"}  # the server may drop an idle one just as it is reused
        self.http = httpx.Client(base_url=self.url, timeout=600, trust_env=False, headers=fresh)
        speculation = {"method": "auto", "model": str(head)}
        speculation["num_speculative_tokens"] = limits.ceiling
        if trees:  # On so small a model, `auto` would capture none.
            speculation["tree_nodes"] = 63
        # A small model would fill a JSON reply with white space.
        grammar = {"backend": "xgrammar", "disable_any_whitespace": True}
        self._command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", self.model),
            *("--device", device.kind, "--speculative-config", json.dumps(speculation)),
            *("--host=127.0.0.1", f"--port={port}", "--disable-uvicorn-access-log"),
            f"--max-num-seqs={limits.max_num_seqs}",
            f"--max-model-len={limits.max_model_len}",
            f"--max-num-batched-tokens={limits.max_num_batched_tokens}",
            f"--block-size={self.block_size}",
            f"--num-gpu-blocks-override={self.blocks + 1}",  # one is the null block
            # Engines may start side by side on one GPU, so they do not size themselves by it.
            *([] if profile_memory else ["--kv-cache-memory-bytes=128M"]),
            f"--gpu-memory-utilization={0.5 if device.kind == 'npu' else 0.05}",
            *("--structured-outputs-config", json.dumps(grammar)),
            "--worker-extension-cls=tests.device.kit.probe.Probe",
            *flags,
        ]
        # Huawei's Triton has no hook for the monitor.
        self.monitored = warm_up and (device.simulated or device.kind == "cuda")
        if not warm_up:
            self._command += ["--kernel-config.enable_jit_warmup=false"]
        if self.monitored:
            self._command += [f"--jit-monitor-mode={JIT_MONITOR}", "--jit-monitor-verbose"]

    @contextmanager
    def launched(self, **variables):
        # The flag alone must reach the engine's process. The development routes reach the probe.
        environment = os.environ | self.device.environment | {"VLLM_SERVER_DEV_MODE": "1"}
        environment |= variables
        del environment["VLLM_ACCEL_DEVICE"]
        environment["VLLM_LOG_STATS_INTERVAL"] = "1"  # so the metrics are fetched mid-reply too
        paths = (os.getenv("PYTHONPATH"), str(ROOT))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        with self.log.open("w") as output:
            self.process = psutil.Popen(
                self._command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        try:
            yield self
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    @contextmanager
    def running(self, **variables):
        with self.launched(**variables):
            self._wait_until_healthy()
            self.engine_process = psutil.Process(self.call("probe_process")["pid"])
            gains = self.call("probe_gains")
            yield self
        doctor.check_agrees(gains, self.log)  # Last, so that a disagreement costs no test.

    def _wait_until_healthy(self):
        deadline = time.monotonic() + START_PATIENCE_S
        while not self.is_healthy():
            if self.process.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"The server did not come up.\n{self.tail()}")
            time.sleep(0.5)

    def is_healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health", timeout=60).is_success
        return False

    def logged(self):
        return self.log.read_text(errors="replace")

    def errors(self):
        """Since it came up, and without what vLLM logs for each request that it refuses."""
        since = self.logged().rpartition("Application startup complete")[2]
        lines = [line for line in since.splitlines() if "ERROR" in line or "Traceback" in line]
        return [line for line in lines if not re.search(r"\[(exception|validation).py:", line)]

    def tail(self):
        """The first errors too: a dead engine fails every request, which buries the cause."""
        last = [x for x in self.logged().splitlines() if "throughput" not in x][-60:]
        lines = [f"The first errors in {self.log}:", *self.errors()[:120], "Its end:", *last]
        return "\n".join(line[:300] for line in lines)

    def log_stacks(self):
        with suppress(psutil.NoSuchProcess):
            self.engine_process.send_signal(signal.SIGUSR1)
            time.sleep(1)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, f"{response.text}\n{self.tail()}"
        return response.json()

    def call(self, method, *args):
        """A method of the worker or of its probe."""
        (result,) = self.post("/collective_rpc", method=method, args=[*map(str, args)])["results"]
        return result

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())
