"""Sampling settings and grammars stay on the fast path, and give the tokens that they do off it."""

import json
import re

import pytest

from tests.device.kit import conditions
from tests.device.kit.checks import EAGER_SAMPLER, MANAGERS
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import make_tokenizer

THINK_START, THINK_END = "<", "/>"
# What an engine needs for these tests. A random model would fill JSON with white space.
ARGUMENTS = {
    "structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True},
    "reasoning_config": {"reasoning_start_str": THINK_START, "reasoning_end_str": THINK_END},
}
WORD = {"type": "string", "pattern": "^[a-p]{1,6}$"}
FIELDS = {"a": WORD, "b": {"enum": ["ab", "ba", 7]}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["a", "b"]}
JSON = {
    "structured_outputs": {"json": SCHEMA | {"additionalProperties": False}},
    "ignore_eos": False,
}


def encode(text):
    return make_tokenizer().encode(text, add_special_tokens=False)


def on_and_off_the_fast_path(engine, asks):
    """The run on the fast path. Off it, vLLM's own sampler must give the same replies."""
    run = engine.check(asks)
    assert set(run.fallbacks) == {"prefill"}, run.fallbacks
    stock = engine.check(asks, conditions.managers_only, steady=[MANAGERS])
    assert [reply.tokens for reply in run.replies] == [reply.tokens for reply in stock.replies]
    return run


def check_logprobs(engine, reply, count):
    expected = engine.models.forward(reply)[0].log_softmax(-1)[len(reply.ask.prompt) - 1 :]
    assert len(reply.logprobs) == len(reply.tokens)
    for token, logprobs, row in zip(reply.tokens, reply.logprobs, expected, strict=False):
        assert token in logprobs and len(logprobs) in (count, count + 1)
        assert logprobs == pytest.approx({key: row[key].item() for key in logprobs}, abs=0.2)


def check_json(reply):
    text = make_tokenizer().decode(reply.tokens, skip_special_tokens=True)
    assert reply.finish_reason == "stop", text
    answer = json.loads(text)
    assert re.fullmatch(WORD["pattern"], answer["a"]) and answer["b"] in FIELDS["b"]["enum"], text


class Settings:
    """For an engine with `ARGUMENTS` and room for three requests."""

    def test_penalties_count_the_prompt_the_reply_and_accepted_drafts(self, engine):
        # With few tokens to choose from, one round's drafts repeat each other.
        few = {"allowed_token_ids": list(range(10, 16))}
        asks = [
            Ask(prompt(4), 14, sampling=few | {"frequency_penalty": 0.3, "presence_penalty": 0.5}),
            Ask(prompt(60), 14, sampling={"repetition_penalty": 1.8}),
            Ask(prompt(5), 14, sampling={"temperature": 0.9, "min_p": 0.4, "seed": 1}),
        ]
        on_and_off_the_fast_path(engine, asks)

    def test_settings_that_force_and_forbid_tokens(self, engine):
        a, b, c = encode("A") + encode("B") + encode("C")
        stops = {"min_tokens": 7, "stop_token_ids": [a], "ignore_eos": False}
        prefers = {"logit_bias": {a: 90.0, b: 60.0, c: 30.0}}
        asks = [
            Ask(prompt(4), 12, sampling=prefers | stops),
            Ask(prompt(5), 10, sampling=prefers | {"bad_words": ["AAA", "AB"]}),
            Ask(encode("x" + THINK_START), 10, sampling=prefers | {"thinking_token_budget": 5}),
        ]
        stopped, censored, budgeted = on_and_off_the_fast_path(engine, asks).replies
        assert stopped.tokens == [b] * 7 + [a]
        assert censored.tokens == ([a, a, c] * 4)[:10]
        assert budgeted.tokens == [a] * 5 + encode(THINK_END) + [a] * 3

    def test_grammars_and_logprobs_in_one_batch(self, engine):
        asks = [
            Ask(prompt(4), 16, sampling={"logprobs": 3}),
            Ask(prompt(5), 40, start=2, sampling=JSON),
            Ask(prompt(6), 40, start=2, sampling=JSON | {"temperature": 1.0, "seed": 0}),
        ]
        free, *constrained = on_and_off_the_fast_path(engine, asks).replies
        check_logprobs(engine, free, 3)
        for reply in constrained:
            check_json(reply)

    def test_vllms_sampler_runs_between_the_graphs_for_the_rest(self, engine):
        asks = [
            Ask(prompt(4), 10, sampling={"logprob_token_ids": [9]}),
            Ask(prompt(5), 40, sampling=JSON | {"logprob_token_ids": [5]}),
        ]
        run = engine.check(asks, steady=[EAGER_SAMPLER])
        assert run.fallbacks["vLLM's sampler, for logprob_token_ids"]
        check_logprobs(engine, run.replies[0], 1)
        check_json(run.replies[1])
