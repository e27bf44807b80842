from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.bench.prompts import Prompt, interleave, read_prompts, spread
from vllm_accel.errors import AccelError


def read(tmp_path, data, name="prompts.txt"):
    (tmp_path / name).write_bytes(data)
    return read_prompts(tmp_path / name)


def test_json_lines_from_windows(tmp_path):
    data = '\ufeff{"turns": ["a\u2028b", "c"], "category": "qa"}\r\n\r\n{"prompt": "é"}\r\n'
    assert read(tmp_path, data.encode()) == [Prompt("a\u2028b", "qa", 1), Prompt("é", "all", 3)]


def test_text_lines_may_look_like_json(tmp_path):
    prompts = read(tmp_path, b'{x} is a set\n  \n{"prompt": 1}')
    assert prompts == [Prompt("{x} is a set", "all", 1), Prompt('{"prompt": 1}', "all", 3)]


@pytest.mark.parametrize(
    "line",
    [b"{", b"[1]", b'{"turns": []}', b'{"turns": "a"}', b'{"prompt": " "}', b"\xff", b"text"]
    + [b'{"prompt": "\\ud800"}', pytest.param(b"[" * 200_000, id="nested")],
)
def test_broken_line_is_named(tmp_path, line):
    with pytest.raises(AccelError, match="line 3: "):
        read(tmp_path, b'{"prompt": "a"}\n\n' + line, "prompts.jsonl")


def test_every_stretch_holds_the_categories_in_proportion():
    prompts = [Prompt("text", category, line) for line, category in enumerate("a" * 8 + "bbbbcccc")]
    order = [prompt.category for prompt in interleave(prompts)]
    assert all(sorted(order[i : i + 4]) == list("aabc") for i in range(0, 16, 4))


def test_empty_or_missing_file(tmp_path):
    with pytest.raises(AccelError, match="no prompts"):
        read(tmp_path, b"\n\n")
    with pytest.raises(AccelError, match="cannot be read"):
        read_prompts(tmp_path / "missing")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=50), st.integers(1, 60))
def test_choice_is_even(categories, count):
    prompts = [Prompt("text", category, line) for line, category in enumerate(categories)]
    chosen = spread(prompts, count)
    assert len(set(chosen)) == min(count, len(prompts))
    taken, there = Counter(p.category for p in chosen), Counter(categories)
    assert all(taken[c] >= min(there[c], max(taken.values()) - 1) for c in there)
