"""What docs/public-surface.md lists is there, and so is what earlier releases listed."""

import argparse
import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest

from tests.public_surface import NEED_A_GPU, NEED_AN_NPU, PATHS, check_imports, row
from vllm_accel.config.options import SPECULATION, keys_of
from vllm_accel.doctor.report import Plan
from vllm_accel.observability.metrics import SERIES
from vllm_accel.simulator import control

ROOT = Path(__file__).parents[2]
# These may grow. One goes only with an upgrade step in CHANGELOG.md.
RELEASED_FLAGS = {
    "doctor": "--json --device",
    "simulate": "--devices --memory-mib --stream-quota --lazy",
    "bench": """-o --output --device --dry-run --report --depths --loads --engine-args --sides --add
        --skip --draft-options --tokens --model --drafter --method --prompts --prompt-count
        --tie-margin --turns --steady --acceptance --memory --max-engines --start-timeout
        --timeout""",
}
RELEASED_TARGETS = "setup doctor serve test test-extended test-unit test-device"
RELEASED_SERIES = {
    "steps": ("role", "mode"),
    "fallbacks": ("reason",),
    "target_tokens": ("kind",),
    "depth_steps": ("depth",),
    "drafts_verified": ("source",),
    "drafts_accepted": ("source",),
    "host_waits": (),
}
RELEASED_PLAN = """model graph_mode method depths drafter max_num_seqs decode_requests
    max_decode_tokens mixed_tokens graphs_at_most graph_limit"""


@pytest.mark.parametrize("path", sorted({*PATHS} - {*NEED_A_GPU, *NEED_AN_NPU}))
def test_the_path_imports(path):
    """tests/config and tests/npu import those that need a device's libraries."""
    check_imports(path)


def test_the_functions_are_there():
    assert callable(resolve_name("vllm_accel.worker.v2.worker.AccelWorker").accel_report)
    for name in ("is_active", "counters", "configure", "configured"):
        assert callable(getattr(control, name))


def test_the_page_lists_each_key_of_ours():
    assert set(row("`--speculative-config`")) == {"auto", "lookup", "none", *keys_of(SPECULATION)}


@pytest.mark.parametrize("command", RELEASED_FLAGS)
def test_released_flags_are_kept(command):
    parser = argparse.ArgumentParser()
    import_module(f"vllm_accel.cli.{command}").add_arguments(parser)
    assert set(RELEASED_FLAGS[command].split()) <= set(parser._option_string_actions)


def test_released_make_targets_are_kept():
    targets = re.findall(r"(?m)^([a-z-]+):", (ROOT / "Makefile").read_text())
    assert set(RELEASED_TARGETS.split()) <= set(targets)


def test_released_series_keep_their_labels():
    assert {name: SERIES[name][1] for name in RELEASED_SERIES} == RELEASED_SERIES


def test_the_doctors_json_keeps_its_released_fields():
    assert set(RELEASED_PLAN.split()) <= {field.name for field in fields(Plan)}
