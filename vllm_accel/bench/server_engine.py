"""A real pair's engine: `vllm serve` on loopback, timed by an HTTP client."""

import random
import socket
import sys
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from vllm_accel.bench.engine import Engine, EngineFailure
from vllm_accel.bench.prompts import Prompt, by_category
from vllm_accel.bench.results import Cell, Reply
from vllm_accel.bench.sides import Side

_HOST = "127.0.0.1"
# A server binds its port long after we choose it, so stay below those that the kernel hands out.
_PORTS = iter(random.sample(range(20_000, 30_000), 10_000))
_TURN_PROMPTS = 10
_WARM_UP = (
    Prompt("Name four rivers and say where each one flows.", "warm-up", 0),
    Prompt("Continue this list: " + ", ".join(map(str, range(130))), "warm-up", 0),
)
_COUNTERS = {
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
}


def server_command(side: Side) -> list[str]:
    vllm = [sys.executable, "-m", "vllm.entrypoints.cli.main"]
    return [*vllm, "serve", side.suite.model, *side.arguments, f"--host={_HOST}"]


def batches(prompts: Sequence[Prompt], load: int) -> list[list[Prompt]]:
    """The prompts of each turn. One at a time, a turn keeps to a category."""
    if load > 1:
        # Short turns would spend much of their time below the load.
        return [list(prompts)]
    return [
        group[start : start + _TURN_PROMPTS]
        for group in by_category(prompts).values()
        for start in range(0, len(group), _TURN_PROMPTS)
    ]


class ServerEngine(Engine):
    def launch(self) -> None:
        # By load and category: microseconds, tokens, drafts and accepted drafts.
        self._totals: dict[int, dict[str, Counter[str]]] = {}
        port = free_port()
        self._client = httpx.Client(
            base_url=f"http://{_HOST}:{port}",
            timeout=self.settings.timeout,
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2),
            trust_env=False,
        )
        # Development mode serves /collective_rpc.
        self._spawn([*server_command(self.side), f"--port={port}"], VLLM_SERVER_DEV_MODE="1")

    def wait_until_up(self) -> None:
        def is_healthy() -> bool:
            time.sleep(0.2)
            with suppress(httpx.TransportError):
                return self._client.get("/health", timeout=2).is_success
            return False

        self._await(is_healthy, self.settings.start_timeout, "start")
        self._mark_up()

    def warm_up(self) -> None:
        for load in self.side.suite.loads:
            self._chat_all(_WARM_UP * load, load)

    def turns(self, load: int) -> int:
        return len(batches(self.side.suite.prompts, load))

    def _measure(self, load: int, turn: int) -> None:
        prompts = batches(self.side.suite.prompts, load)[turn]
        before = self._read_counters()
        started = time.perf_counter()
        replies = self._chat_all(prompts, load)
        seconds = time.perf_counter() - started
        category = prompts[0].category if load == 1 else "all"
        totals = self._totals.setdefault(load, {}).setdefault(category, Counter())
        totals.update(self._read_counters() - before)
        totals.update(microseconds=round(1e6 * seconds), tokens=sum(r.tokens for r in replies))
        self.result.replies += replies

    def _summarise(self, load: int) -> Cell:
        categories = self._totals[load]
        total = sum(categories.values(), Counter())
        return Cell(
            load=load,
            tokens_per_s=1e6 * total["tokens"] / total["microseconds"],
            acceptance=_acceptance(total),
            acceptance_by_category={name: _acceptance(c) for name, c in categories.items()},
        )

    def _accel_report(self) -> dict[str, Any]:
        answer = self._request("POST", "/collective_rpc", {"method": "accel_report"})
        report: dict[str, Any] = answer.json()["results"][0]
        return report

    def _chat_all(self, prompts: Sequence[Prompt], load: int) -> list[Reply]:
        pool = ThreadPoolExecutor(load)
        try:
            return list(pool.map(lambda prompt: self._chat(prompt, load), prompts))
        finally:
            # After a failure or Ctrl-C, the requests in flight end when the server is killed.
            pool.shutdown(wait=False, cancel_futures=True)

    def _chat(self, prompt: Prompt, load: int) -> Reply:
        body = {
            "messages": [{"role": "user", "content": prompt.text}],
            "max_tokens": self.side.suite.tokens,
            "temperature": 0,
            # A model's own default would make the reply differ from its plain argmax.
            "repetition_penalty": 1,
            "return_token_ids": True,
            # The prefix cache stays on, as users have it, and never hits.
            "cache_salt": uuid.uuid4().hex,
        }
        try:
            answer = self._request("POST", "/v1/chat/completions", body).json()
        except EngineFailure as error:
            which = f"the prompt on line {prompt.line}" if prompt.line else "a warm-up prompt"
            raise EngineFailure(f"For {which}: {error}") from error
        (choice,) = answer["choices"]
        return Reply(
            load=load,
            line=prompt.line,
            text=choice["message"]["content"] or "",
            tokens=answer["usage"]["completion_tokens"],
            token_ids=choice["token_ids"],
            prompt_token_ids=answer["prompt_token_ids"],
        )

    def _read_counters(self) -> Counter[str]:
        counters: Counter[str] = Counter()
        if self.side.depth:
            for family in text_string_to_metric_families(self._request("GET", "/metrics").text):
                for sample in family.samples:
                    if sample.name in _COUNTERS:
                        counters[_COUNTERS[sample.name]] += int(sample.value)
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


def _acceptance(totals: Counter[str]) -> float:
    """Tokens a round: the accepted drafts, and the target's own."""
    return 1 + totals["accepted"] / max(totals["drafts"], 1)


def free_port() -> int:
    for port in _PORTS:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((_HOST, port))
            return port
    raise EngineFailure(f"No port is free on {_HOST}")
