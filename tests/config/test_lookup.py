"""What a model with no drafter is given."""

import pytest

from tests.config.checkpoints import EAGLE, QWEN_9B, QWEN_9B_TENSORS, save, write


@pytest.mark.parametrize("given", [{"method": "auto"}, {"lookup": True}])
def test_auto_drafts_by_lookup_alone(build, llama, given):
    built = build(llama, **given)
    assert (built.method, built.depths) == ("lookup", [0, 1, 2, 3, 5, 7]), built.error
    options = built.facts["options"]
    assert options.lookup and not options.lean_drafter and "lookup alone" in built.log


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"method": "auto"}, True),
        ({"method": "auto", "successors": False}, False),
        ({"method": "lookup", "num_speculative_tokens": 3}, False),
        ({"method": "lookup", "num_speculative_tokens": 3, "successors": True}, True),
    ],
)
def test_the_table_of_successors_is_on_under_auto(build, llama, given, expected):
    assert build(llama, **given).facts["options"].successors == expected


def test_a_drafter_has_no_table_of_successors(build, llama, tmp_path):
    drafter = str(save(tmp_path / "drafter", EAGLE))
    assert not build(llama, method="auto", model=drafter).facts["options"].successors
    assert "Remove successors" in build(llama, method="auto", model=drafter, successors=True).error


def test_a_fine_tune_that_dropped_its_mtp_tensors_drafts_by_lookup(build, tmp_path):
    target = write(tmp_path, QWEN_9B, {"model.weight": QWEN_9B_TENSORS["model.weight"]})
    assert build(target, method="auto").method == "lookup"


def test_the_method_lookup_keeps_its_depth(build, llama):
    built = build(llama, method="lookup", num_speculative_tokens=4)
    assert (built.method, built.depths, built.facts["options"].lookup) == ("lookup", [4], True)


def test_a_gpu_keeps_vllms_ngram(build, llama):
    assert build(llama, method="ngram", num_speculative_tokens=4).method == "ngram"


def test_lookup_is_offered_unless_speculation_was_turned_off(build, llama):
    assert build(llama).log.count('{"method": "auto"}') == 1
    assert "speculation is off" not in build(llama, method="none").log


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"lookup_scope": "world"}, "must be 'request' or 'server'"),
        ({"method": "ngram", "lookup_scope": "server"}, "lookup_scope needs lookup"),
        ({"method": "lookup"}, "needs num_speculative_tokens"),
        ({"method": "lookup", "num_speculative_tokens": 33}, "32 or less"),
        ({"method": "auto", "num_speculative_tokens": 400}, "lookup makes at most 32"),
        ({"method": "auto", "successors": "maybe"}, "must be true or false"),
        ({"method": "auto", "lookup": False}, "leaves nothing to draft"),
        ({"method": "auto", "lean_drafter": True}, "Remove lean_drafter"),
        ({"method": "lookup", "num_speculative_tokens": 2, "model": "x"}, "Remove model"),
    ],
)
def test_bad_settings_get_one_line(build, llama, given, message):
    built = build(llama, **given)
    assert built.ours and message in built.error and "\n" not in built.error, built.error
