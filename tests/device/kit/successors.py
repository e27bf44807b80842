"""Conditions and checks for an engine that has a table of successors."""

import math
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from tests.device.kit.lookup import best_span, copied
from tests.device.kit.records import Ask, Reply
from tests.device.kit.targets import VOCAB_SIZE

BUILDER = "vllm_accel.worker.v2.warmup.successors"


def chain(history, count, table):
    """The drafts of lookup alone, with the table."""
    if best_span(history, [], len(table))[0] is not None:
        return copied(history, count, len(table))
    text = history[-1:]
    for _ in range(count):
        text.append(table[text[-1]][0])
    return text[1:]


@contextmanager
def built_whole(host):
    """At start-up: build all of it, not from an earlier run's file, and note how."""
    from vllm_accel.worker.v2.warmup.runner import WarmupRunner

    read, prompts = WarmupRunner.prompt_logprobs, []

    def note_and_read(warmup, batch, count):
        prompts.extend(batch)
        return read(warmup, batch, count)

    host.cache_root = TemporaryDirectory()
    with (
        _kept_in(host.cache_root.name, seconds=math.inf),
        patch.object(WarmupRunner, "prompt_logprobs", note_and_read),
    ):
        yield
    host.notes["successor_prompts"] = prompts
    worker = host.llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker
    host.notes["successors"] = worker.model_runner.lookup.successors.tokens.tolist()


@contextmanager
def _kept_in(folder, seconds):
    """VLLM_CACHE_ROOT holds compiled models too, so only the table is moved."""
    from vllm_accel.drafters.successors import cache

    path_for = cache.path_for

    def moved(model):
        return Path(folder, path_for(model).name)

    with patch.object(cache, "path_for", moved), patch(f"{BUILDER}.MAX_SECONDS", seconds):
        yield


def _fill(host):
    from vllm_accel.worker.v2.warmup.successors import fill_successors

    with torch.inference_mode():
        host.runner.lookup.successors.tokens.zero_()
    return fill_successors(host.core.model_executor.driver_worker.worker, host.runner)


def _table(host):
    return host.runner.lookup.successors.tokens.tolist()


@contextmanager
def filled_again(host):
    """After the run, note the table, and then fill it as the next start would."""
    yield
    host.notes["successors"] = _table(host)
    with _kept_in(host.cache_root.name, seconds=0):
        host.notes["status"] = _fill(host)
    host.notes["filled again"] = _table(host)


@contextmanager
def built_in_turns(host):
    """After the run, fill it as starts would that have no time."""
    yield
    statuses = host.notes["statuses"] = []
    with TemporaryDirectory() as folder, _kept_in(folder, seconds=0):
        while not statuses or statuses[-1].startswith("on for"):
            statuses.append(_fill(host))
    host.notes["successors"] = _table(host)


def check_is_the_models(engine):
    """Each token's first successor is among the fp32 target's best in one of its prompts."""
    best = [set() for _ in range(VOCAB_SIZE)]
    for text in engine.facts["successor_prompts"]:
        logits = engine.models.forward(Reply(Ask(text, 1)))[0]
        for token, row in zip(text[1:-1], logits[1:], strict=False):
            best[token].update(row.topk(8).indices.tolist())
    assert all(best), "every token must have been read"
    table = engine.facts["successors"]
    assert not [token for token in range(VOCAB_SIZE) if table[token][0] not in best[token]]
    # That says something only if another token's entry would not do as well.
    assert sum(table[token - 1][0] in best[token] for token in range(VOCAB_SIZE)) < VOCAB_SIZE // 2
