"""One side's `vllm serve` on loopback: its processes, its log and its counters."""

import os
import random
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_accel.backends.quiet import SOCKET_VARIABLE
from vllm_accel.bench.process import ProcessGroup, cause_in
from vllm_accel.bench.results import SideResult
from vllm_accel.bench.sides import Side
from vllm_accel.platform.selection import DEVICE_VARIABLE

_HOST = "127.0.0.1"
# A server binds its port long after we choose it, so stay below those that the kernel hands out.
_PORTS = iter(random.sample(range(20_000, 30_000), 10_000))
# Each series, with our name for it and the factor that makes it a whole number.
_COUNTERS = {
    "vllm:spec_decode_num_drafts_total": ("drafts", 1),
    "vllm:spec_decode_num_accepted_tokens_total": ("accepted", 1),
    "vllm:num_preemptions_total": ("preemptions", 1),
    # vLLM observes this once for each request in each step, however many tokens the step gave.
    "vllm:inter_token_latency_seconds_count": ("steps", 1),
    "vllm:inter_token_latency_seconds_sum": ("step_us", 1_000_000),
}


class EngineFailure(Exception):
    """One engine is lost. The others go on."""


@dataclass(frozen=True)
class Settings:
    device: str
    start_timeout: float
    timeout: float
    tie_margin: float
    # No cell begins later than this many seconds into the run.
    time_limit: float


def server_command(side: Side) -> list[str]:
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    return [*vllm, "serve", side.suite.model, *side.arguments, f"--host={_HOST}"]


class ServerEngine:
    def __init__(self, side: Side, settings: Settings, log: Path, scratch: Path) -> None:
        self.side, self.settings, self._log, self._scratch = side, settings, log, scratch
        self.result = SideResult(
            name=side.name,
            role=side.role,
            depth=side.depth,
            auto=side.auto,
            variant=side.variant,
            drafter=side.has_drafter,
            base=side.base,
            brief=side.brief,
            log=log.name,
        )
        self.processes: ProcessGroup | None = None
        # The engine connects here while it times itself.
        self.quiet_socket = scratch.with_suffix(".socket")

    def launch(self) -> None:
        port = free_port()
        self.url = f"http://{_HOST}:{port}"
        self._client = httpx.Client(
            base_url=self.url,
            timeout=self.settings.timeout,
            limits=httpx.Limits(keepalive_expiry=2),
            trust_env=False,
        )
        self.result.command = [*server_command(self.side), f"--port={port}"]
        self.result.environment = self._prepare_environment()
        inherited = {
            k: v for k, v in os.environ.items() if k not in ("VLLM_API_KEY", DEVICE_VARIABLE)
        }
        self._launched = time.monotonic()
        self.processes = ProcessGroup(
            self.result.command, inherited | self.result.environment, self._log
        )

    def _prepare_environment(self) -> dict[str, str]:
        home = os.getenv("XDG_CACHE_HOME", Path.home() / ".cache")
        shared = Path(os.getenv("VLLM_CACHE_ROOT", Path(home, "vllm"))).expanduser().absolute()
        # Every engine compiles its model itself: in a common cache they would overwrite each
        # other's files, and the later one would start sooner. They do share vLLM's notes on
        # model classes, and Triton's and DeepGEMM's kernels.
        (shared / "modelinfos").mkdir(parents=True, exist_ok=True)
        self._scratch.mkdir(parents=True)
        (self._scratch / "modelinfos").symlink_to(shared / "modelinfos")
        variables = {
            "VLLM_SERVER_DEV_MODE": "1",  # It serves /collective_rpc.
            "VLLM_CACHE_ROOT": str(self._scratch),
            "VLLM_RPC_BASE_PATH": str(self._scratch),
            "TRITON_CACHE_DIR": os.getenv("TRITON_CACHE_DIR", str(shared / "bench-triton")),
            "DG_JIT_CACHE_DIR": os.getenv("DG_JIT_CACHE_DIR", str(shared / "deep_gemm")),
            "VLLM_NO_USAGE_STATS": "1",
            "PYTHONUNBUFFERED": "1",
            "VLLM_PLUGINS": "",
        }
        if self.side.role == "ours":
            variables["VLLM_PLUGINS"] = "accel"
            variables[DEVICE_VARIABLE] = self.settings.device
            variables[SOCKET_VARIABLE] = str(self.quiet_socket)
        return variables

    def wait_until_up(self) -> None:
        assert self.processes is not None
        while not self._is_healthy():
            if (status := self.processes.main.poll()) is not None:
                raise EngineFailure(f"It exited with status {status}")
            if time.monotonic() - self._launched > self.settings.start_timeout:
                raise EngineFailure(f"It did not start within {self.settings.start_timeout:g} s")
        self.result.startup_s = time.monotonic() - self._launched - self.processes.paused_s

    def fail(self, reason: str) -> None:
        self.kill()
        self.wait()
        cause = cause_in(self._read_log())
        self.result.error = f"{reason}. Its log says: {cause}" if cause else reason

    def kill(self) -> None:
        if self.processes is not None:
            self.processes.kill()

    def wait(self) -> None:
        if self.processes is not None:
            self.processes.wait()

    def _read_log(self) -> str:
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def _is_healthy(self) -> bool:
        time.sleep(0.2)
        with suppress(httpx.TransportError):
            return self._client.get("/health", timeout=2).is_success
        return False

    def _accel_report(self) -> dict[str, Any]:
        report: dict[str, Any] = self._call_worker("accel_report")
        return report

    def _call_worker(self, method: str) -> Any:
        return self._request("POST", "/collective_rpc", {"method": method}).json()["results"][0]

    def _read_counters(self) -> Counter[str]:
        counters: Counter[str] = Counter()
        for family in text_string_to_metric_families(self._request("GET", "/metrics").text):
            for sample in family.samples:
                if sample.name in _COUNTERS:
                    name, factor = _COUNTERS[sample.name]
                    counters[name] += round(factor * sample.value)
        return counters

    def _request(self, method: str, path: str, body: Any = None) -> httpx.Response:
        try:
            answer = self._client.request(method, path, json=body)
        except httpx.TimeoutException as error:
            raise EngineFailure(f"It did not answer within {self.settings.timeout:g} s") from error
        except httpx.TransportError as error:
            raise EngineFailure(f"It dropped the connection ({error})") from error
        if not answer.is_success:
            raise EngineFailure(f"{path} answered {answer.status_code}: {answer.text[:300]}")
        return answer


def free_port() -> int:
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((_HOST, port))
            return port
    raise EngineFailure(f"No port is free on {_HOST}")
