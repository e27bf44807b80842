"""Judges every token of the soak by the fp32 target, fed the server's own choices.

Many replies share a pass, and the device is asked once for each.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.nn.functional import one_hot

from tests.device.soak.clients import Choice, Outcome
from tests.device.soak.rounding import sway

PASS_TOKENS, PASS_ROWS = 8192, 1024
MAX_TOP_K = 64
# Among 100,000 tokens a few are rounded further than the margin, but none this many times as far.
GROSS = 2.5
# Faults in more than one reply of this many are not put down to rounding.
REPLIES_PER_EXCUSE = 300


class Sample(NamedTuple):
    outcome: Outcome
    choice: Choice

    @property
    def body(self):
        return self.outcome.request.body

    @property
    def sequence(self):
        return self.outcome.prompt + self.choice.tokens

    @property
    def first_row(self):
        """The first position whose logits are needed."""
        return 0 if self.choice.prompt_logprobs else len(self.outcome.prompt) - 1

    def __str__(self):
        return f"{self.outcome.request} -> {self.choice.tokens}"


class Fault(NamedTuple):
    sample: Sample
    row: int  # the position whose logits are at issue
    token: int
    what: str

    def __str__(self):
        return f"{self.what}, in {self.sample}"


@dataclass
class Verdict:
    tokens: int = 0
    strays: list[Fault] = field(default_factory=list)  # beyond the margin
    wrong: list[Fault] = field(default_factory=list)  # far beyond it
    logprobs: int = 0
    wrong_logprobs: list[Fault] = field(default_factory=list)
    excused: list[str] = field(default_factory=list)
    worst: Counter[str] = field(default_factory=Counter)  # in deviations of the logits
    # Of tokens drawn with a temperature alone: how far their log-probabilities sum from what
    # they should, the variance of that sum, and their number.
    draws: torch.Tensor = field(default_factory=lambda: torch.zeros(3, dtype=torch.float64))


class Judge:
    def __init__(self, target, tokenizer, margin):
        self._target, self._tokenizer, self._margin = target, tokenizer, margin
        self.verdict = Verdict()

    @torch.no_grad()
    def judge(self, outcomes):
        samples = [Sample(o, c) for o in outcomes for c in o.choices.values() if c.tokens]
        batch, rows = [], 0
        for sample in sorted(samples, key=lambda sample: len(sample.sequence)):
            if (len(batch) + 1) * len(sample.sequence) > PASS_TOKENS or rows > PASS_ROWS:
                self._judge_batch(batch)
                batch, rows = [], 0
            batch.append(sample)
            rows += len(sample.sequence) - sample.first_row
        if batch:
            self._judge_batch(batch)
        self._excuse(most=max(1, len(samples) // REPLIES_PER_EXCUSE))
        return self.verdict

    def _excuse(self, most):
        """Drop each fault at which rounding moves the fp32 model itself beyond the margin."""
        kinds = (self.verdict.strays, self.verdict.wrong, self.verdict.wrong_logprobs)
        if len({id(fault.sample) for faults in kinds for fault in faults}) > most:
            return
        for faults in kinds:
            suspects, faults[:] = faults[:], []
            for fault in suspects:
                moved = sway(self._target, fault.sample.sequence, fault.row, fault.token)
                fault = fault._replace(what=f"{fault.what} (rounding sways it by {moved:.2f})")
                if moved > self._margin:
                    self.verdict.excused.append(str(fault))
                else:
                    faults.append(fault)

    def _tensor(self, values):
        return torch.tensor(values, device=self._target.device)

    def _judge_batch(self, batch):
        width = len(batch[-1].sequence)
        padded = self._tensor([s.sequence + [0] * (width - len(s.sequence)) for s in batch])
        hidden = self._target.model(padded, use_cache=False).last_hidden_state
        parts = [hidden[i, s.first_row : len(s.sequence) - 1] for i, s in enumerate(batch)]
        all_logits = self._target.lm_head(torch.cat(parts)).split([len(part) for part in parts])
        free = []
        for sample, logits in zip(batch, all_logits, strict=True):
            self._check_logprobs(sample, logits)
            if "response_format" not in sample.body:  # the grammar decides, so it is parsed
                free.append((sample, logits[-len(sample.choice.tokens) :]))
        if free:
            self._check_tokens(free)

    def _check_logprobs(self, sample, logits):
        given = sample.choice.prompt_logprobs + sample.choice.logprobs
        entries = [(row, *entry) for row, top in enumerate(given) for entry in top.items()]
        if not entries or len(given) > len(logits):  # their number is checked with the reply's form
            return
        rows, tokens, values = map(self._tensor, zip(*entries, strict=True))
        errors = (logits.log_softmax(1)[rows, tokens] - values).abs() / logits.std(1)[rows]
        error, index = (value.item() for value in errors.max(0))
        self.verdict.logprobs += len(entries)
        self.verdict.worst["logprob"] = max(self.verdict.worst["logprob"], error)
        if not error <= GROSS * self._margin:
            row, token, value = entries[index]
            what = f"logprob {value:.2f} of {token} in row {row} is {error:.2f} deviations off"
            self.verdict.wrong_logprobs.append(Fault(sample, sample.first_row + row, token, what))

    def _check_tokens(self, pairs):
        places = [(sample, i) for sample, logits in pairs for i in range(len(logits))]
        tokens = self._tensor([sample.choice.tokens[i] for sample, i in places])[:, None]
        spread = torch.cat([logits for _, logits in pairs]).std(1, keepdim=True)
        scores = torch.cat([self._processed(*pair) for pair in pairs])  # [rows, vocab]
        settings = self._tensor([_settings(sample.body) for sample, _ in places]).T[..., None]
        near, far = (
            allowed(scores, tokens, times * self._margin * spread, *settings)
            for times in (1, GROSS)
        )
        chosen, verdict = scores.gather(1, tokens), self.verdict
        shortfalls = (scores.amax(1, keepdim=True) - chosen) / spread
        ranks = (scores > chosen).sum(1, keepdim=True)
        rows = torch.cat([near, far, shortfalls, ranks], 1).tolist()
        for (sample, i), (is_near, is_far, shortfall, rank) in zip(places, rows, strict=True):
            if not sample.body["temperature"]:
                verdict.worst["greedy token"] = max(verdict.worst["greedy token"], shortfall)
            if not is_near:
                what = f"token {i} has rank {rank:.0f}, {shortfall:.2f} deviations below the best"
                row = len(sample.outcome.prompt) + i - 1
                fault = Fault(sample, row, sample.choice.tokens[i], what)
                (verdict.strays if is_far else verdict.wrong).append(fault)
        verdict.tokens += len(places)

        temperature, top_k, top_p, min_p = settings
        whole = ((top_k == 0) & (top_p == 1) & (min_p == 0) & far)[:, 0]
        logprobs = (scores[whole] / temperature[whole]).log_softmax(1).clamp(min=-1e4)
        mean = (logprobs.exp() * logprobs).sum(1, keepdim=True)
        variance = (logprobs.exp() * (logprobs - mean) ** 2).sum()
        excess = (logprobs.gather(1, tokens[whole]) - mean).sum()
        verdict.draws += torch.tensor([excess.item(), variance.item(), len(logprobs)])

    def _processed(self, sample, logits):
        """[tokens, vocab]: the logits after the request's biases, masks and penalties."""
        body, scores = sample.body, logits.clone()
        if bias := body.get("logit_bias"):
            scores[:, [*map(int, bias)]] += self._tensor([*bias.values()])
        if kept := body.get("allowed_token_ids"):
            scores.fill_(-torch.inf)[:, kept] = logits[:, kept]
        if least := body.get("min_tokens"):
            scores[:least, [*body["stop_token_ids"], self._tokenizer.eos_token_id]] = -torch.inf
        if any(name.endswith("_penalty") for name in body):
            each = one_hot(self._tensor(sample.choice.tokens), logits.shape[1])
            counts = each.cumsum(0) - each
            seen = counts > 0
            seen[:, sample.outcome.prompt] = True
            factor = body.get("repetition_penalty", 1.0)
            scores = torch.where(seen, scores * torch.where(scores > 0, 1 / factor, factor), scores)
            scores -= body.get("frequency_penalty", 0.0) * counts
            scores -= body.get("presence_penalty", 0.0) * (counts > 0)
        for word in body.get("bad_words", ()):  # each is one token, and may be so after a space
            for spelling in (word, f" {word}"):
                if len(ids := self._tokenizer.encode(spelling, add_special_tokens=False)) == 1:
                    scores[:, ids[0]] = -torch.inf
        return scores


def _settings(body):
    if not body["temperature"]:
        return 1.0, 1, 1.0, 0.0
    return body["temperature"], body.get("top_k", 0), body.get("top_p", 1.0), body.get("min_p", 0.0)


def allowed(scores, tokens, slack, temperature, top_k, top_p, min_p):
    """Whether a sampler could draw each row's token, if two scores may be `slack` off each other.

    `scores` is [rows, vocab], and the rest are [rows, 1]. A `top_k` of 0 keeps every token.
    """
    chosen = scores.gather(1, tokens)
    rivals = scores > chosen + slack  # those that beat the token however they were rounded
    best = scores.topk(MAX_TOP_K).values
    last = best.gather(1, (top_k.long() - 1).clamp(min=0)).masked_fill(top_k == 0, -torch.inf)
    floor = torch.maximum(last, best[:, :1] + temperature * min_p.log()) - slack
    # The least that the rivals can weigh among the tokens that top-k and min-p may keep.
    weights = ((scores - slack * rivals) / temperature).masked_fill(scores < floor, -torch.inf)
    ahead = (weights.softmax(1) * rivals).sum(1, keepdim=True)
    return chosen.isfinite() & (chosen >= floor) & ((ahead < top_p) | (top_p == 1))
