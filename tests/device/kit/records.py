"""What a test and its engine's process send each other."""

import random
from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Image:
    """A square of `side` * `side` prompt tokens that are sent as an image's embeddings."""

    offset: int
    side: int
    embeddings: list[list[float]] = field(repr=False)
    placeholder: int  # the token that marks its place
    pixels: list | None = field(default=None, repr=False)  # [height, width, 3], sent instead


@dataclass(frozen=True)
class Ask:
    """One request. Greedy, and blind to the end-of-text token, unless `sampling` says otherwise."""

    prompt: list[int]
    max_tokens: int = 12
    start: int = 0  # the engine step at which it arrives
    abort: int | None = None  # the engine step at which its client leaves
    sampling: dict[str, Any] = field(default_factory=dict)
    image: Image | None = None
    cache_salt: str | None = None

    @property
    def temperature(self):
        return self.sampling.get("temperature", 0.0)


@dataclass(frozen=True)
class Round:
    """One verification of one request's drafts."""

    known: int  # tokens before the first draft, the prompt included
    drafts: list[int]
    accepted: int
    step: "Step"


@dataclass(frozen=True)
class Step:
    """One step of the engine."""

    index: int
    requests: int
    depth: int  # of the drafts that it makes
    steady: bool  # every request decodes, with all its drafts
    paths: dict[str, str]  # the mode in which each role ran, by `accel_report`

    def __str__(self):
        return f"step {self.index} ({self.requests} requests, depth {self.depth}, {self.paths})"


@dataclass
class Reply:
    ask: Ask
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    cached_tokens: int = 0
    logprobs: list[dict[int, float]] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)

    @property
    def sequence(self):
        return self.ask.prompt + self.tokens

    def __str__(self):
        ask = self.ask
        return f"the request with {len(ask.prompt)} prompt tokens, {ask.start=}, {ask.sampling=}"


@dataclass
class Run:
    replies: list[Reply]
    steps: list[Step] = field(default_factory=list)
    fallbacks: Counter[str] = field(default_factory=Counter)
    host_waits: int = 0
    preemptions: int = 0
    notes: dict[str, Any] = field(default_factory=dict)  # left by the run's conditions

    @property
    def rounds(self):
        return [round_ for reply in self.replies for round_ in reply.rounds]

    @property
    def acceptance(self):
        """The share of rounds whose first draft was accepted."""
        return sum(round_.accepted > 0 for round_ in self.rounds) / max(len(self.rounds), 1)


def prompt(length, seed=0):
    """Random bytes. Prompts that differ in length or seed share no prefix."""
    return list(random.Random(f"{length} {seed}").randbytes(length))
