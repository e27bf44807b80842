"""The speculative methods that the NPU serves by another."""

import pytest

from tests.npu.configs import make_config


@pytest.mark.parametrize(
    ("given", "depth", "ignored"),
    [
        ({"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 4}, 3, True),
        ({"model": "[ngram]", "num_speculative_tokens": 2}, 2, False),
        ({"method": "suffix"}, 8, False),
    ],
)
def test_ngram_and_suffix_become_lookup_and_say_so(tmp_path, monkeypatch, given, depth, ignored):
    from vllm_accel.config.lookup import logger

    lines = []
    monkeypatch.setattr(logger, "warning", lambda text, *values: lines.append(text % values))
    speculation = make_config(tmp_path, speculative_config=given).speculative_config
    assert (speculation.custom_method, speculation.num_speculative_tokens) == ("lookup", depth)
    (line,) = [line for line in lines if "served by method 'lookup'" in line]
    assert ("ignores prompt_lookup_max" in line) == ignored
