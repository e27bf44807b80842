"""Stands in for vLLM in an engine's process, so that bench can run where there is no device.

FAKE_FAULTS maps a side, such as `accel-3`, to how it should go wrong.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from vllm_accel.backends.quiet import quiet_device

OURS = os.environ["VLLM_PLUGINS"] == "accel"
FLAGS = dict(flag[2:].partition("=")[::2] for flag in sys.argv[1:] if flag.startswith("--"))
SPECULATION = json.loads(FLAGS.get("speculative-config", '{"method": "none"}'))
DEPTH = SPECULATION.get("num_speculative_tokens", 0)
NAME = f"{os.environ['VLLM_PLUGINS']}-{DEPTH}"
FAULT = json.loads(os.getenv("FAKE_FAULTS", "{}")).get(NAME)


def note(kind, value):
    with Path(os.environ["FAKE_NOTES"]).open("a") as notes:
        notes.write(json.dumps([NAME, kind, value]) + "\n")


def start():
    core = subprocess.Popen(["sleep", "600"])
    note("pids", [os.getpid(), core.pid])
    print("WARNING [image.py:1] RuntimeError: could not load a codec")
    if FAULT == "crash":
        print("(EngineCore pid=7) ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory")
        raise RuntimeError("Engine core initialization failed. See root cause above.")
    if FAULT == "hang":
        time.sleep(600)
    if FAULT in ("time", "die-timing"):
        time_itself()
    while FAULT == "slow" and Path(os.environ["FAKE_NOTES"]).read_text().count('"timed"') < 2:
        time.sleep(0.05)
    note("up", None)


def report(rounds, prefills):
    assert OURS
    steps = {"round": {"full": rounds}, "target": {"piecewise": prefills}}
    return {"steps": steps, "fallbacks": {"prefill": prefills}, "depths": {str(DEPTH): rounds}}


def engine_pids():
    notes = map(json.loads, Path(os.environ["FAKE_NOTES"]).read_text().splitlines())
    return {name: pids for name, kind, pids in notes if kind == "pids"}


def time_itself():
    """Waits until the engine `-3` has begun, and notes whether it is paused during the timing."""
    while "-3" not in engine_pids():
        time.sleep(0.05)
    with quiet_device():
        others = [psutil.Process(pid) for pid in engine_pids()["-3"]]
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline and any(p.status() != "stopped" for p in others):
            time.sleep(0.05)
        note("timed", [process.status() for process in others])
        if FAULT == "die-timing":
            os._exit(1)
