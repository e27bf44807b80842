"""An engine that is `vllm serve` on loopback."""

import random
import socket
import sys
import time
from collections import Counter
from contextlib import suppress
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_accel.bench.engine import Engine, EngineFailure
from vllm_accel.bench.sides import Side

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


def server_command(side: Side) -> list[str]:
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    return [*vllm, "serve", side.suite.model, *side.arguments, f"--host={_HOST}"]


class ServerEngine(Engine):
    def launch(self) -> None:
        port = free_port()
        self.url = f"http://{_HOST}:{port}"
        self._client = httpx.Client(
            base_url=self.url,
            timeout=self.settings.timeout,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            trust_env=False,
        )
        # Development mode serves /collective_rpc.
        self._spawn([*server_command(self.side), f"--port={port}"], VLLM_SERVER_DEV_MODE="1")

    def wait_until_up(self) -> None:
        self._await(self._is_healthy, self.settings.start_timeout, "start")
        self._mark_up()

    def _is_healthy(self) -> bool:
        time.sleep(0.2)
        with suppress(httpx.TransportError):
            return self._client.get("/health", timeout=2).is_success
        return False

    def _accel_report(self) -> dict[str, Any]:
        answer = self._request("POST", "/collective_rpc", {"method": "accel_report"})
        report: dict[str, Any] = answer.json()["results"][0]
        return report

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


def acceptance_length(totals: Counter[str]) -> float:
    """Tokens a round: the accepted drafts, and the target's own."""
    return 1 + totals["accepted"] / max(totals["drafts"], 1)


def free_port() -> int:
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((_HOST, port))
            return port
    raise EngineFailure(f"No port is free on {_HOST}")
