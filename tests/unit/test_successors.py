"""The table of successors on the host: its entries, and its file."""

from collections import Counter

import numpy as np
import pytest
import torch

from vllm_accel.drafters.successors import cache
from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS, Entries

VOCAB_SIZE = 20


def seen(count, seed=0):
    """The best tokens after `count` ids in two contexts, and their logits."""
    random = np.random.default_rng(seed)
    ids = np.tile(np.arange(VOCAB_SIZE), (count, 2, 1))
    tokens = random.permuted(ids, axis=2)[:, :, :NUM_SUCCESSORS]
    return tokens, random.normal(size=tokens.shape).astype(np.float32)


@pytest.fixture
def entries():
    entries = Entries.empty(VOCAB_SIZE)
    entries.extend(*seen(5))
    return entries


def test_an_entry_holds_the_likeliest_over_all_contexts(entries):
    tokens, logits = seen(7, seed=1)
    entries.extend(tokens, logits)
    probs = torch.tensor(logits).softmax(2) / 3
    for index in range(7):
        total = Counter()
        for token, prob in zip(tokens[index].flat, probs[index].flatten().tolist(), strict=True):
            total[token] += prob
        best, best_probs = zip(*total.most_common(NUM_SUCCESSORS), strict=True)
        assert entries.tokens[5 + index].tolist() == list(best)
        assert entries.probs[5 + index] == pytest.approx(best_probs, abs=1e-6)
    assert entries.num_known == 12 and entries.tokens[12, 0] == 12 and not entries.probs[12:].any()


def test_no_successor_is_outside_the_vocabulary_or_has_a_broken_logit():
    (tokens, logits), entries = seen(3), Entries.empty(VOCAB_SIZE)
    tokens[0, :, 0], logits[1], logits[2, :, 1:] = VOCAB_SIZE, np.nan, -np.inf
    entries.extend(tokens, logits)
    assert entries.tokens.max() < VOCAB_SIZE and np.isfinite(entries.probs).all()
    assert not entries.probs[1].any() and not entries.probs[2, 2:].any()


def test_the_file_holds_the_table(entries, tmp_path):
    path = tmp_path / "new" / "table.npz"
    assert cache.load(path, VOCAB_SIZE).num_known == 0
    cache.save(path, entries)
    loaded = cache.load(path, VOCAB_SIZE)
    assert loaded.num_known == 5 and list(path.parent.iterdir()) == [path]
    assert (loaded.tokens == entries.tokens).all() and (loaded.probs == entries.probs).all()


@pytest.mark.parametrize("fault", ["empty", "cut short", "one bit", "version", "vocabulary"])
def test_a_damaged_or_stale_file_is_built_again(entries, tmp_path, monkeypatch, fault):
    cache.save(path := tmp_path / "table.npz", entries)
    data = bytearray(path.read_bytes())
    if fault == "one bit":
        data[data.index(entries.probs.tobytes())] ^= 1
    path.write_bytes(data[: {"empty": 0, "cut short": 500}.get(fault)])
    if fault == "version":
        monkeypatch.setattr(cache, "FORMAT_VERSION", 2)
    vocab_size = VOCAB_SIZE + 1 if fault == "vocabulary" else VOCAB_SIZE
    loaded = cache.load(path, vocab_size)
    assert loaded.num_known == 0 and len(loaded.tokens) == vocab_size


def test_the_files_name_follows_the_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    before = cache.path_for(model)
    assert before == cache.path_for(model) and before.is_relative_to(tmp_path)
    model.weight.data *= 1.01
    assert cache.path_for(model) != before
