"""vLLM is as `record.py` last found it, wherever we override, replace or stand in for it."""

import inspect

import pytest
from vllm.platforms import current_platform  # noqa: F401  (our modules need it resolved)

from tests.contract import record

RECORD = record.load()
WRITE_ANEW = "Then run `vllm-accel simulate -- python -m tests.contract.record`."


@pytest.mark.parametrize("name", RECORD["signatures"])
def test_the_whole_signature_is_unchanged(name):
    """A rename would orphan our override, and our `**kwargs` would swallow a new argument."""
    assert record.signature(name) == RECORD["signatures"][name], f"Follow vLLM. {WRITE_ANEW}"


@pytest.mark.parametrize("name", record.REPLACED_BY_THE_ROUND)
def test_a_step_does_nothing_new(name):
    advice = f"Do the same in the round, or keep the feature off the fast path. {WRITE_ANEW}"
    assert set(record.uses(name)) == set(RECORD["uses"][name].split()), advice


@pytest.mark.parametrize("name", record.STATES)
def test_a_state_has_no_new_field(name):
    advice = f"The round ignores a field that it does not know. Teach it. {WRITE_ANEW}"
    assert set(record.fields(name)) == set(RECORD["fields"][name].split()), advice


def test_the_record_has_everything_that_we_replace():
    missing = record.replaced_names() - RECORD["signatures"].keys()
    assert not missing, f"Check what these replace. {WRITE_ANEW}"


def _takes_every_argument(ours, stock_signature):
    positional, keywords = [], []
    names = positional
    for parameter in stock_signature.split(", "):
        if parameter.startswith("*"):
            names = keywords
        elif (name := parameter.partition("=")[0]).isidentifier():
            names.append(name)
    signature = inspect.signature(ours)
    # vLLM writes `*args` where it leaves the parameters to each subclass.
    bind = signature.bind_partial if "*args" in stock_signature else signature.bind
    try:
        bound = bind(*positional, **{name: name for name in keywords})
    except TypeError:
        return False
    # Each argument must arrive under its own name, or among `*args` and `**kwargs`.
    return all(value == name for name, value in bound.arguments.items() if isinstance(value, str))


def test_each_override_takes_every_argument_of_vllms():
    narrower = {
        f"{ours.__module__}.{ours.__qualname__}": record.signature(name)
        for ours, name in record.overrides()
        # We call our own constructors.
        if ours.__name__ != "__init__" and not _takes_every_argument(ours, record.signature(name))
    }
    assert not narrower
