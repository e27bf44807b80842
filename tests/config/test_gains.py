"""The table of features, and the gains that each rules out."""

import re
from dataclasses import fields

import pytest
from vllm.engine.arg_utils import EngineArgs

from vllm_accel.config.gains import FEATURES, NO_DECODE_GRAPHS, Gain


def test_names_are_unique_and_every_gain_has_a_row():
    assert len({feature.name for feature in FEATURES}) == len(FEATURES)
    assert {gain for feature in FEATURES for gain in feature.rules_out} == set(Gain)


def test_each_cure_names_flags_that_vllm_has():
    named = {flag for feature in FEATURES for flag in re.findall(r"--([\w-]+)", feature.cure)}
    assert named <= {field.name.replace("_", "-") for field in fields(EngineArgs)}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {}),
        (["--enable-lora"], {"LoRA": "FUSED_PASS TREES MIXED_FULL_GRAPHS DEFAULT_DRAFTER"}),
        (["-dp=2"], {}),  # A dense model's replicas are engines of their own.
        (["-tp=2"], {"several devices": "FUSED_PASS MIXED_FULL_GRAPHS"}),
        (["--cpu-offload-gb=1"], {"offloaded weights": "FUSED_PASS"}),
        (
            ["--enforce-eager"],
            {NO_DECODE_GRAPHS.name: "FAST_PATH FUSED_PASS TREES MIXED_FULL_GRAPHS"},
        ),
    ],
)
def test_a_flag_rules_out_its_gains_and_no_others(build, llama, flags, expected):
    built = build(llama, *flags, method="auto")
    assert built.facts["obstacles"] == expected, built.error
