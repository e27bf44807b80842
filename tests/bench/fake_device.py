"""Runs `vllm-accel bench` on a make-believe GPU, whose engines are those of fake_vllm/."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil

from vllm_accel.bench import device
from vllm_accel.bench.results import DeviceInfo, HostSpeed
from vllm_accel.cli.main import main


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_notes(path, kind):
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    return [(name, value) for name, found, value in map(json.loads, lines) if found == kind]


class FakeDevice:
    """The core process of a stock engine holds 5 GiB, and that of ours 5.5."""

    def __init__(self, kind, simulated):
        self.info = DeviceInfo(kind=kind, name="Fake GPU", memory_gib=100, simulated=simulated)

    def free_bytes(self):
        engines = read_notes(os.environ["FAKE_NOTES"], "pids")
        used = sum(5 + 0.5 * ("accel" in name) for name, pids in engines if is_running(pids[1]))
        return int((100 - used) * 2**30)

    def host_speed(self):
        return HostSpeed(python_loop_ms=40, launch_us=3.5)

    def release(self):
        pass


def score_replies(model, device, replies):
    for reply in replies:
        reply.gap = 0.0 if reply.token_ids == [7, 8, 9] else 3.0


if __name__ == "__main__":
    device.Device = FakeDevice
    sys.modules["vllm_accel.bench.reference"] = SimpleNamespace(score_replies=score_replies)
    sys.modules["vllm_accel.bench.random_weights"] = SimpleNamespace(
        write_random_drafter=lambda *_: None
    )
    if not os.getenv("FAKE_PLOT"):  # Importing matplotlib takes longer than the rest of a run.
        sys.modules["vllm_accel.bench.plot"] = SimpleNamespace(draw=lambda *_: None)
    sys.exit(main(["bench", "--device=cuda", *sys.argv[1:]]))
