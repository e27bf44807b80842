"""Our keys of --speculative-config and --additional-config, as people type them."""

from contextlib import suppress
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field
from pydantic.dataclasses import dataclass

from vllm_accel.config import options
from vllm_accel.config.options import ADDITIONAL, SPECULATION, SpeculationOptions
from vllm_accel.errors import AccelError


@dataclass(frozen=True)
class Extended(SpeculationOptions):
    """One line for each new key."""

    width: Annotated[int, Field(ge=1)] = options._option(SPECULATION, 1, under_auto=4)
    some_mode: Literal["on", "off"] = options._option(ADDITIONAL, "on")


@pytest.fixture(scope="module", autouse=True)
def extended():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(options, "SpeculationOptions", Extended)
        yield


def carried(parsed, additional_config):
    return Extended.of(SimpleNamespace(additional_config=parsed.added_to(additional_config)))


def test_both_flags_reach_the_workers():
    additional = {"vllm_accel": {"some-mode": "off"}, "theirs": 1}
    parsed = Extended.parse({"lookup": "false", "width": "2", "model": "x"}, additional, auto=True)
    assert (parsed.lean_drafter, parsed.lookup) == (True, False)
    assert (parsed.width, parsed.some_mode) == (2, "off")
    assert carried(parsed, additional) == parsed
    assert parsed.added_to(additional).items() >= additional.items()


def test_arguments_that_are_used_again_forget_the_first_result():
    used = Extended.parse({}, {}, auto=True).added_to({})
    assert carried(Extended.parse({}, used), used) == Extended()


@pytest.mark.parametrize(
    ("speculative", "additional", "message"),
    [
        ({}, "foo", "--additional-config takes a JSON object, not 'foo'"),
        ({}, {"vllm_accel": 1}, '"vllm_accel" in --additional-config takes a JSON object'),
        ({}, {"vllm_accel": {"some_mod": "on"}}, "no key 'some_mod'.* is 'some_mode'"),
        ({}, {"vllm_accel": {"auto_depth": True}}, "no key 'auto_depth'"),
        ({}, {"vllm_accel": {"lookup": True}}, "Move it to --speculative-config"),
        ({}, {"vllm_accel": {"some_mode": 1}}, "some_mode .* must be 'on' or 'off', not 1"),
        ({"width": 0}, {}, "width in --speculative-config must be greater .* 1, not 0"),
        ({"lookup": 7}, {}, "lookup in --speculative-config must be true or false, not 7"),
    ],
)
def test_a_mistake_is_named(speculative, additional, message):
    with pytest.raises(AccelError, match=message):
        Extended.parse(speculative, additional)


KEYS = st.sampled_from(["vllm_accel", "lookup", "width", "some_mode", "some-mode", "", 1])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["2", "on", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(KEYS, JSON, max_size=2), JSON | st.fixed_dictionaries({"vllm_accel": JSON}))
def test_any_json_is_parsed_or_refused_in_our_words(speculative, additional):
    with suppress(AccelError):
        parsed = Extended.parse(speculative, additional)
        assert carried(parsed, additional) == parsed
