"""The requests of a suite's serving traffic. Every side gets the same ones."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice, product
from math import ceil, sqrt
from typing import Any, NamedTuple

from vllm_accel.bench.prompts import Prompt
from vllm_accel.bench.workloads import HISTORY, SCHEMA_INSTRUCTION, STEADY, Case, Mix, Settings

_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 4, 64
# At a high load, only the last prompts of a warm-up are whole. The others just fill the batch.
_WHOLE_WARM_UP_PROMPTS = 96
# Short, so that nearly every step of `steady` only decodes.
_STEADY_PROMPT_TOKENS = 128
_COUNTED_TOKENS = 32
_TASKS = ["Explain", "Write a story about", "List ten facts about", "Write a quiz on"]
_TASKS += ["Write a letter about", "Give the history of", "Write a speech on", "Review a book on"]
_TOPICS = ["tides", "chess", "bread", "glaciers", "bicycles", "bees", "opera", "compilers"]
_TOPICS += ["deserts", "coffee", "bridges", "comets", "banks", "maps", "sleep", "printing"]
_READERS = ("a child", "an engineer", "a tourist", "a farmer", "a judge", "a nurse", "a poet")
# Prompts for the requests that only keep the load up, so that they use up none of the user's.
_FILLERS = [
    Prompt(f"{task} {topic}, for {reader}.", "filler", 0)
    for task, topic, reader in product(_TASKS, _TOPICS, _READERS)
]


class Request(NamedTuple):
    body: dict[str, Any]
    # The part of the body that decides how tokens are chosen.
    settings: Settings
    # The prompt's line in its file, or 0.
    line: int = 0
    category: str = "all"


class Turn(NamedTuple):
    """A stretch of traffic. Requests are sent in this order, each as an earlier one ends."""

    # Replies of staggered lengths, so that the measured requests do not all arrive at once.
    lead_in: list[Request]
    measured: list[Request]
    # Keeps the load up until the whole lead-in runs, and until the last measured request has ended.
    lead_out: Iterator[Request]

    def by_category(self) -> dict[str, "Turn"]:
        """The measured requests alone, as a turn for each category."""
        turns: dict[str, Turn] = {}
        for request in self.measured:
            turns.setdefault(request.category, Turn([], [], iter(()))).measured.append(request)
        return turns


@dataclass(frozen=True)
class Traffic:
    mix: Mix
    cases: tuple[Case, ...]
    turns: int
    # The measured requests of a turn at load 1.
    requests: int
    # The longest reply of a real model, and the shortest of a shape.
    tokens: int
    # A real model has prompts. A shape has their mean length, and that of a shared history.
    prompts: Sequence[Prompt] = field(default=(), repr=False)
    prompt_tokens: int = 0
    history_tokens: int = 0

    @property
    def path(self) -> str:
        return "/v1/chat/completions" if self.prompts else "/v1/completions"

    @property
    def loads(self) -> list[int]:
        return sorted({case.load for case in self.cases})

    def size(self, load: int) -> int:
        """Requests overlap under load, so a turn of like length holds more of them."""
        return max(load, round(self.requests * sqrt(load)))

    def repeats(self, case: Case) -> bool:
        """Whether the prompts run out by the end of this case, so that some are sent again."""
        return 0 < len(self.prompts) < self._first(case, self.turns)

    def turn(self, case: Case, turn: int) -> Turn:
        size, first = self.size(case.load), self._first(case, turn)
        draws = random.Random(f"{case} {turn}")
        # Even steps over the range give every turn the same mean lengths.
        prompt_sizes, reply_sizes = (
            draws.sample([(i + 0.5) / size for i in range(size)], size) for _ in range(2)
        )
        measured = []
        for i in range(size):
            lap, at = divmod(first + i, max(len(self.prompts), 1))
            prompt = self.prompts[at] if self.prompts else None
            sizes = prompt_sizes[i], reply_sizes[i]
            measured.append(self._request(case, i, draws, prompt, f"lap {lap}", *sizes))
        fillers = self._fillers(case, draws)
        lead_in = list(islice(fillers, case.load if case.load > 1 else 0))
        for i, request in enumerate(lead_in):
            # The longest goes first, so that none ends while the others' prompts still queue.
            _shorten(request, ceil(request.body["max_tokens"] * (1 - i / case.load)))
        return Turn(lead_in, measured, fillers)

    def warm_up(self, case: Case) -> Turn:
        """A case's own kind of traffic with short replies, so that its kernels are compiled.

        New prompts join a full batch, as in a turn, and then the batch drains.
        """
        number = max(_WARM_UP_REQUESTS, ceil(1.5 * case.load), len(self.mix.kinds(case.workload)))
        draws = random.Random(f"{case} warm-up")
        requests = list(islice(self._fillers(case, draws), number))
        for request in requests:
            _shorten(request, draws.randint(_WARM_UP_TOKENS // 2, _WARM_UP_TOKENS))
        if not self.prompts:
            for request in requests[:-_WHOLE_WARM_UP_PROMPTS]:
                del request.body["prompt"][_STEADY_PROMPT_TOKENS:]
        return Turn([], requests, iter(()))

    def one_batch(self, case: Case) -> Turn:
        """A case's own kind of requests, just long enough to decode together for some rounds."""
        requests = list(islice(self._fillers(case, random.Random(f"{case} batch")), case.load))
        for request in requests:
            # The first replies grow while the other prompts queue.
            _shorten(request, _COUNTED_TOKENS + case.load)
        return Turn([], requests, iter(()))

    def priming(self) -> Turn:
        """One request that puts the shared history into the prefix cache."""
        request = next(self._fillers(Case(HISTORY, 1), random.Random("priming")))
        _shorten(request, 1)
        return Turn([], [request], iter(()))

    def _first(self, case: Case, turn: int) -> int:
        """The number of requests that are measured before this turn."""
        earlier = self.cases[: self.cases.index(case)]
        return self.turns * sum(self.size(c.load) for c in earlier) + turn * self.size(case.load)

    def _fillers(self, case: Case, draws: random.Random) -> Iterator[Request]:
        for index in count():
            prompt = draws.choice(_FILLERS) if self.prompts else None
            salt = f"{draws.getrandbits(64):x}"
            yield self._request(case, index, draws, prompt, salt, draws.random(), draws.random())

    def _request(
        self,
        case: Case,
        index: int,
        draws: random.Random,
        prompt: Prompt | None,
        salt: str,
        prompt_size: float,
        reply_size: float,
    ) -> Request:
        """The sizes run from 0 to 1, and place a shape's lengths within their ranges."""
        settings = self.mix.settings(case.workload, index)
        body = {
            # With a seed, sides that sample alike write the same reply, and so do like work.
            "seed": draws.getrandbits(31),
            **settings,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if prompt:
            text = prompt.text + (SCHEMA_INSTRUCTION if "response_format" in settings else "")
            body["messages"] = [{"role": "user", "content": text}]
            # A prompt that is sent again has another salt, so the prefix cache does not hold it.
            body |= {"max_tokens": self.tokens, "return_token_ids": True, "cache_salt": salt}
        else:
            vocabulary = range(self.mix.vocab)
            length = ceil(self.prompt_tokens * (0.5 + prompt_size))
            if case.workload == STEADY:
                length = min(_STEADY_PROMPT_TOKENS, self.prompt_tokens)
            ids = draws.choices(vocabulary, k=length)
            if case.workload == HISTORY:
                ids = random.Random(HISTORY).choices(vocabulary, k=self.history_tokens) + ids
            tokens = round(self.tokens * (1 + 2 * reply_size))
            body |= {"prompt": ids, "max_tokens": tokens, "ignore_eos": True}
        request = Request(body, settings)
        if prompt:
            request = request._replace(line=prompt.line, category=prompt.category)
        _shorten(request, body["max_tokens"])
        return request


def _shorten(request: Request, tokens: int) -> None:
    """Limit the reply. vLLM refuses a minimum above the maximum."""
    body = request.body
    body["max_tokens"] = min(body["max_tokens"], tokens)
    if "min_tokens" in body:
        body["min_tokens"] = min(body["min_tokens"], body["max_tokens"])
