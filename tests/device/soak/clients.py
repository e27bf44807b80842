"""Sends the soak's waves through the `openai` client, and keeps what came back."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import openai

from tests.device.soak.traffic import Request

GIVE_UP_S = 0.02


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    stop_reason: str | int | None = None
    logprobs: list[dict[int, float]] = field(default_factory=list)  # for each token
    prompt_logprobs: list[dict[int, float]] = field(default_factory=list)  # from the second on


@dataclass
class Outcome:
    request: Request
    prompt: list[int] | None = None
    choices: dict[int, Choice] = field(default_factory=dict)
    status: int = 200
    error: str | None = None
    left: bool = False

    def add(self, answer):
        """A whole answer or one chunk, from either route."""
        self.prompt = answer.get("prompt_token_ids") or self.prompt
        for part in answer["choices"]:
            self.prompt = part.get("prompt_token_ids") or self.prompt
            choice = self.choices.setdefault(part["index"], Choice())
            choice.tokens += part.get("token_ids") or []
            message = part.get("message") or part.get("delta") or {}
            choice.text += part.get("text") or message.get("content") or ""
            choice.finish_reason = part.get("finish_reason")
            choice.stop_reason = part.get("stop_reason")
            for top in (part.get("logprobs") or {}).get("top_logprobs", ()):
                choice.logprobs.append({int(t.partition(":")[2]): p for t, p in top.items()})
            for top in (part.get("prompt_logprobs") or ())[1:]:
                choice.prompt_logprobs.append({int(t): p["logprob"] for t, p in top.items()})


class Clients:
    def __init__(self, server, patience_s):
        self._server, self._patience_s = server, patience_s
        self.broken = None  # why nothing more is sent
        self._local = threading.local()

    def send(self, wave):
        with ThreadPoolExecutor(wave.clients, initializer=self._connect) as pool:
            return [outcome for outcome in pool.map(self._send, wave.requests) if outcome]

    def _connect(self):
        """A client for each thread: a shared pool of connections gets slow as it grows."""
        self._local.client = openai.OpenAI(
            base_url=f"{self._server.url}/v1",
            api_key="none",
            timeout=self._patience_s,
            max_retries=0,
            # Loading certificates for plain HTTP on loopback would take longer than a reply.
            http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        )

    def _send(self, request):
        if self.broken:
            return None
        outcome = Outcome(request)
        try:
            self._exchange(self._local.client, request, outcome)
        except openai.APIStatusError as error:
            outcome.status, outcome.error = error.status_code, error.message
        except Exception as error:  # a time-out, a lost connection, or an error inside a stream
            outcome.status, outcome.error = 0, f"{error!r}, from {error.__cause__!r}"
            if "Timeout" in outcome.error:
                self.broken = self.broken or f"no answer in {self._patience_s} s to {request}"
        if not 0 < outcome.status < 500 and not self.broken and not self._server.is_healthy():
            self.broken = f"the server is unhealthy after {outcome.error} for {request}"
        return outcome

    def _exchange(self, client, request, outcome):
        if request.raw:
            headers = {"headers": {"Content-Type": "application/json"}}
            client.post("/completions", cast_to=object, content=request.raw, options=headers)
            return
        body = request.body | {"return_token_ids": True}
        route, text = client.completions, "prompt"
        if "messages" in body:
            route, text = client.chat.completions, "messages"
        named = {"model": self._server.model, text: body[text], "stream": body["stream"]}
        if request.leaves_after == 0:
            outcome.left = True
            impatient = openai.Timeout(self._patience_s, read=GIVE_UP_S)
            with suppress(openai.APITimeoutError):
                route.create(**named, extra_body=body, timeout=impatient)
        elif not body["stream"]:
            outcome.add(route.create(**named, extra_body=body).to_dict(warnings=False))
        else:
            with route.create(**named, extra_body=body) as stream:
                for count, chunk in enumerate(stream, 1):
                    outcome.add(chunk.to_dict(warnings=False))
                    if count == request.leaves_after:
                        outcome.left = True
                        break
