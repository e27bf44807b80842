"""What the soak sends: waves of requests, all drawn from one seed."""

import json
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_accel import bench

SAMPLINGS = (
    *[{"temperature": 0}] * 3,
    {"temperature": 0.7},
    {"temperature": 1.0},
    {"temperature": 1.2, "top_k": 4},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 0.8, "top_k": 20, "top_p": 0.9},
)
# A wave of these alone uses the plainest sampler, and may have trees in every step.
PLAIN = ("plain", "plain", "chat", "stop strings", "several", "leaves", "cached", "repeats")
OTHERS = (
    *("schema", "logprobs", "penalties", "logit_bias", "min_p", "malformed", "gives up"),
    *("prompt logprobs", "allowed tokens", "bad words", "stop tokens", "longest", "chat schema"),
)


def _object(**fields):
    shape = {"type": "object", "properties": fields, "required": [*fields]}
    return shape | {"additionalProperties": False}


# Each with the most tokens that a reply can need: one a character, and the end.
SCHEMAS = (
    (_object(a={"type": "boolean"}), 14),
    (_object(a={"type": "string", "pattern": "^[a-p]{1,6}$"}, b={"enum": ["ab", 7]}), 30),
    (_object(n={"type": "array", "items": {"enum": [1, 22, None]}, "maxItems": 3}), 30),
)


@dataclass
class Request:
    index: int
    kind: str
    body: dict[str, Any]
    leaves_after: int | None = None  # chunks with tokens; 0 is before any answer
    raw: bytes | None = None  # sent in place of the body

    def __str__(self):
        return f"request {self.index} ({self.kind}) {self.raw or json.dumps(self.body)}"


@dataclass
class Wave:
    clients: int
    requests: list[Request]
    depths: list[int] = field(default_factory=list)  # of its steps in turn, or auto's choice


class Traffic:
    def __init__(self, seed, server, tokenizer, longest_reply, crowd_reply):
        self._random, self._server, self._limits = random.Random(seed), server, server.limits
        self._vocab_size = len(tokenizer)
        self._longest_reply, self._crowd_reply = longest_reply, crowd_reply
        files = sorted((Path(bench.__file__).parent / "data").glob("*.jsonl"))
        texts = [json.loads(line)["prompt"] for f in files for line in f.read_bytes().splitlines()]
        self._questions = [text for text in texts if len(text) < 120 and text.isascii()]
        corpus = tokenizer.encode("\n\n".join(texts), add_special_tokens=False)
        # After a prompt that ends inside a character, vLLM puts some of it in the reply's text.
        self._corpus = [token for token in corpus if "\ufffd" not in tokenizer.decode([token])]
        self._decks, self._count, self._begun = {}, 0, False

    def phase(self, size):
        """`size` requests. The first wave overfills the cache, and the others vary in width.

        The first phase has every kind of request, and on top of its size every malformed one.
        """
        width = self._limits.max_num_seqs
        widths = sorted({1, 2, 3, *(max(1, width * eighths // 8) for eighths in (1, 3, 8, 12))})
        waves = [self._crowd()]
        if not self._begun:
            self._begun, size = True, size + len(self._flaws())
            kinds = [*PLAIN[1:], *OTHERS, *["malformed"] * len(self._flaws())]
            self._random.shuffle(kinds)
            waves.append(Wave(width, [*map(self.request, kinds)], self._every_depth()))
        while (left := size - sum(len(wave.requests) for wave in waves)) > 0:
            kinds, clients = self._deal("waves", [(k, w) for k in (PLAIN, OTHERS) for w in widths])
            kinds = kinds if kinds is PLAIN else OTHERS + PLAIN[1:]
            count = min(left, 3 * clients + size // 100)
            requests = [self.request(self._deal(kinds, kinds)) for _ in range(count)]
            # The policy follows the clock, and may never leave one depth.
            forced = self._deal("forced", (False, True))
            waves.append(Wave(clients, requests, self._every_depth() if forced else []))
        return waves

    def request(self, kind):
        rng = self._random
        # Mostly short prompts, which are the ones sensitive to a wrong length.
        length = rng.choice([rng.randint(1, 9), rng.randint(1, 40), rng.randint(10, 70)])
        body = {"prompt": self._text(length), "max_tokens": rng.randint(1, self._longest_reply)}
        body |= self._deal("samplings", SAMPLINGS) | {"stream": self._deal("streams", (0, 1)) > 0}
        if rng.random() < 0.8:
            body["seed"] = rng.getrandbits(48)
        self._count += 1
        request = Request(self._count, kind, body)
        self._shape(request)
        return request

    def _shape(self, request):
        rng, body, limits = self._random, request.body, self._limits
        if "chat" in request.kind:
            del body["prompt"]
            body["messages"] = [{"role": "user", "content": rng.choice(self._questions)}]
        match request.kind:
            case "schema" | "chat schema":
                schema, body["max_tokens"] = self._deal("schemas", SCHEMAS, shuffled=False)
                described = {"name": "answer", "schema": schema}
                body["response_format"] = {"type": "json_schema", "json_schema": described}
            case "stop strings":
                body["stop"] = rng.sample([".", "\n", " the", "e ", "a", "in"], 2)
            case "stop tokens":
                body["stop_token_ids"] = self._text(12)
                body["min_tokens"] = rng.randint(0, body["max_tokens"])
            case "several":
                body |= {"n": rng.randint(2, 3), "temperature": body["temperature"] or 0.9}
            case "leaves" | "gives up":
                request.leaves_after = rng.randint(1, 3) if request.kind == "leaves" else 0
                body |= {"max_tokens": 150, "ignore_eos": True}
                body["stream"] = request.kind == "leaves"
            case "cached":  # under EAGLE a hit gives up its last block
                shared = max(2 * self._server.block_size, limits.max_model_len // 5)
                body["prompt"] = self._corpus[: shared + rng.randint(0, 2)] + body["prompt"][:9]
            case "repeats":  # which lookup drafts
                body["prompt"] = (self._text(rng.randint(5, 16)) * 4)[:-3]
            case "longest":  # the reply ends at the model's last position
                body["prompt"] = self._corpus[: limits.max_model_len - body["max_tokens"]]
                body["ignore_eos"] = True
            case "logprobs":
                body |= {"logprobs": rng.choice([0, 1, 5, 20]), "return_tokens_as_token_ids": True}
            case "prompt logprobs":
                body |= {"prompt_logprobs": rng.randint(0, 2), "stream": False}
            case "penalties":
                ranges = {"presence": (-1, 2), "frequency": (-0.5, 2), "repetition": (0.9, 1.5)}
                for name in rng.sample(sorted(ranges), rng.randint(1, 3)):
                    body[f"{name}_penalty"] = round(rng.uniform(*ranges[name]), 2)
            case "logit_bias":
                body["logit_bias"] = {str(t): rng.choice([-100, -4, 4, 9]) for t in self._text(8)}
            case "min_p":
                body |= {"min_p": rng.choice([0.05, 0.3]), "temperature": 1.1}
            case "allowed tokens":
                body["allowed_token_ids"] = sorted(set(self._text(40)))
            case "bad words":
                body["bad_words"] = ["a", ",", "."]
            case "malformed":
                flaw = self._deal("flaws", self._flaws())
                request.raw = flaw if isinstance(flaw, bytes) else None
                body |= {"stream": False} | ({} if request.raw else flaw)

    def _flaws(self):
        beyond = self._vocab_size + 1000
        no_schema = {"name": "answer", "schema": {"type": "no such type"}}
        return (
            {"prompt": self._corpus[: self._limits.max_model_len + 1]},
            {"max_tokens": self._limits.max_model_len + 1},
            {"prompt": [5, beyond]},
            {"prompt": [5, -1]},
            {"prompt": ""},
            {"max_tokens": -3},
            {"temperature": -1},
            {"top_p": 0},
            {"top_k": "many"},
            {"n": 0},
            {"logprobs": 1000},
            {"logit_bias": {str(beyond): 1}},
            {"allowed_token_ids": []},
            # vLLM checks these four only in its worker.
            {"allowed_token_ids": [5] * 1025},
            {"logit_bias": dict.fromkeys(range(1025), 1)},
            {"stop_token_ids": [*range(100, 228)], "min_tokens": 1},
            {"seed": 2**63 - 1, "n": 2, "temperature": 1},
            {"response_format": {"type": "json_schema", "json_schema": no_schema}},
            {"model": "no such model"},
            b'{"prompt": "cut o',
            b"[]",
        )

    def _crowd(self):
        """Prompts that just fit the cache together, and replies that need another block each."""
        server = self._server
        clients = min(self._limits.max_num_seqs, server.blocks)
        filled = server.blocks // clients * server.block_size - self._limits.ceiling - 1
        requests = [self.request("crowd") for _ in range(clients)]
        for request in requests:
            request.body |= {"prompt": self._text(filled), "ignore_eos": True}
            request.body["max_tokens"] = self._crowd_reply
        return Wave(clients, requests, [self._limits.ceiling])

    def _every_depth(self):
        depths = [depth for depth in (0, 1, 2, 3, 5, 7) if depth <= self._limits.ceiling]
        depths += self._server.tree_sizes
        self._random.shuffle(depths)
        return [depth for depth in depths for _ in range(self._random.randint(2, 6))]

    def _text(self, length):
        start = self._random.randrange(len(self._corpus) - length)
        return self._corpus[start : start + length]

    def _deal(self, name, cards, shuffled=True):
        """Every card comes once before any comes twice, so a short soak has variety too."""
        deck = self._decks.setdefault(name, [])
        if not deck:
            deck += self._random.sample(cards, len(cards)) if shuffled else reversed(cards)
        return deck.pop()
