"""The request settings of each serving workload."""

from collections.abc import Mapping
from math import ceil
from typing import Any, NamedTuple

Settings = dict[str, Any]

STEADY = "steady"
HISTORY = "history"
WORKLOADS = ("sampled", "greedy", "penalty", "logprobs", "json", "mixed", HISTORY, STEADY)

# top_k and the penalty are spelt out, so that a model's own defaults do not apply.
_SAMPLED = {"temperature": 0.7, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.0}
_GREEDY = {"temperature": 0}
_PENALTY = {"repetition_penalty": 1.05}
_TOP_LOGPROBS = 5
SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "title": {"type": "string"},
        "topic": {"enum": ["science", "history", "language", "code", "people", "other"]},
        "answer": {"type": "string"},
        "confidence": {"type": "integer"},
        "needs_sources": {"type": "boolean"},
    },
    "required": ["title", "topic", "answer", "confidence", "needs_sources"],
    "additionalProperties": False,
}
SCHEMA_INSTRUCTION = f"\n\nReply briefly, in JSON with the keys {', '.join(SCHEMA['properties'])}."
_JSON = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}}
}


class Case(NamedTuple):
    """What one cell measures. The load is the number of requests in flight."""

    workload: str
    load: int

    def __str__(self) -> str:
        return f"{self.workload} at load {self.load}"


class Mix(NamedTuple):
    """Gives each request of a workload its settings."""

    # Overrides from the user, for every request.
    sampling: Mapping[str, Any]
    json_share: float
    vocab: int
    # A shape has no tokenizer, so it has no chat endpoint, no grammar and no bad words.
    has_tokenizer: bool

    def settings(self, workload: str, index: int) -> Settings:
        if workload == "json":
            # Spreads the share evenly, starting with the first request.
            chosen = ceil((index + 1) * self.json_share) > ceil(index * self.json_share)
            extra: Settings = _JSON if chosen else {}
        else:
            kinds = self.kinds(workload)
            extra = kinds[index % len(kinds)]
        return {**_SAMPLED, **self.sampling, **extra}

    def kinds(self, workload: str) -> list[Settings]:
        """The settings that a workload's requests take in turn."""
        logprobs: Settings = {"logprobs": True, "top_logprobs": _TOP_LOGPROBS}
        if not self.has_tokenizer:
            logprobs = {"logprobs": _TOP_LOGPROBS, "return_tokens_as_token_ids": True}
        if workload != "mixed":
            single: dict[str, Settings] = {
                "greedy": _GREEDY,
                STEADY: _GREEDY,
                "penalty": _PENALTY,
                "logprobs": logprobs,
                "json": _JSON,
            }
            return [single.get(workload, {})]
        kinds: list[Settings] = [
            _PENALTY,
            logprobs,
            {"presence_penalty": 0.3, "frequency_penalty": 0.2, **_GREEDY},
            {"min_p": 0.05, "min_tokens": 8},
            {"logit_bias": {"30": 1.5, "31": -4}},
            {"allowed_token_ids": list(range(min(self.vocab, 1000)))},
        ]
        if self.has_tokenizer:
            kinds += [_JSON, {"bad_words": ["very", "of course"]}]
        return [*kinds, {}]
