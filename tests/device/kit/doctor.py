"""Holds what `doctor` says of an engine's gains to the engine's own start-up table."""

import re
import traceback
from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch


@contextmanager
def consulted():
    """Around an engine's start. Gives a dict that then holds each gain's state, or an error."""
    from vllm import EngineArgs

    create, configs, states = EngineArgs.create_engine_config, [], {}

    def create_and_keep(*args, **kwargs):
        config = create(*args, **kwargs)
        with _noting_errors(states):
            configs.append(deepcopy(config))  # The worker writes what it finds into the original.
        return config

    with patch.object(EngineArgs, "create_engine_config", create_and_keep):
        yield states
    states |= judged(configs[0]) if configs else {}


def judged(config):
    states = {}
    with _noting_errors(states):
        from vllm_accel.doctor.gains import judge_gains

        states |= {verdict.name: verdict.state for verdict in judge_gains(config)}
    return states


@contextmanager
def _noting_errors(states):
    """A fault of doctor's must not cost the engine's other tests."""
    try:
        yield
    except Exception:
        states.setdefault("error", traceback.format_exc())


def _gains_in_table(log):
    table = log.partition("vllm_accel: ready")[2]

    def line(label):
        found = re.search(rf"\b{label}: (.*)", table)
        return found[1] if found else "off"

    drafter = line("drafter")
    alone = "lookup alone" in drafter
    return ({"successors": line("successors").startswith("on")} if alone else {}) | {
        "fast path": line("fast path").startswith("on"),
        "fused pass": line("fused target pass").startswith("on"),
        "draft trees": not line("draft trees").startswith("off"),
        "lean drafter": ", lean" in drafter,
        "lookup": "lookup" in drafter,
        "automatic depth": "depth 0/" in drafter,
        "ReplaySSM": "ReplaySSM" in drafter,
    }


def check_agrees(states, log):
    assert "error" not in states, states["error"]
    table = _gains_in_table(log.read_text(errors="replace"))
    states = {"ReplaySSM": "off"} | states  # It is listed only for recurrent layers.
    assert states.keys() == table.keys()
    wrong = {
        name: state
        for name, state in states.items()
        if state != "start-up" and (state == "on") != table[name]
    }
    assert not wrong, f"doctor says {wrong}, and the start-up table in {log} says otherwise"
