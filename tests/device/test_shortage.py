"""A server whose device runs out of memory or streams in a capture ends with the flag to change."""

from contextlib import ExitStack
from functools import cache

import pytest

from tests.device.kit.engine import START_PATIENCE_S
from tests.device.kit.models import Models
from tests.device.kit.probe import SHORTAGE
from tests.device.kit.server import FORK, Limits, Server
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
LIMITS = Limits(2, max_model_len=128, max_num_batched_tokens=16, cache_tokens=256, ceiling=2)
CAPTURING = "while warming up and capturing graphs"
SMALLER_CACHE = f"out of memory {CAPTURING}. Lower --num-gpu-blocks-override (now"
# The first is met in the profiling pass. Each names what runs out, and in whose capture.
CASES = {
    "memory:target": "out of memory while profiling the widest batch. Lower --max-num-seqs",
    "memory:draft_decode": SMALLER_CACHE,
    "memory:round verify": SMALLER_CACHE,
    "streams:target": f"out of streams {CAPTURING}. Each graph takes one",
}


@pytest.fixture(scope="module")
def launch(device, log, tmp_path_factory):
    Models(Recipe("llama", "eagle")).save(folder := tmp_path_factory.mktemp("models"))
    flags, variables = [], FORK if device.simulated else {}
    if device.kind == "cuda":  # torch.compile would take longer than all the rest
        flags += ['--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}']

    @cache
    def launch(case):
        own_log = log.with_stem(f"{log.stem}_{[*CASES].index(case)}")
        parts = (device, own_log, folder / "target", folder / "head", LIMITS, *flags)
        server = Server(*parts, profile_memory=case == "memory:target", warm_up=False)
        return stack.enter_context(server.launched(**{SHORTAGE: case}, **variables))

    with ExitStack() as stack:
        if device.kind == "cuda":  # side by side
            for case in CASES:
                if case.startswith("memory"):
                    launch(case)
        yield launch


@pytest.mark.parametrize("case", CASES)
def test_the_last_line_names_the_cure(launch, device, case):
    if case.startswith("streams") and not device.simulated:
        pytest.skip("only the simulator's quota of streams can be set")
    server = launch(case)
    assert server.process.wait(START_PATIENCE_S) == 1, server.tail()
    # Python's own helper process may warn of a semaphore after the server has gone.
    *_, last = (line for line in server.logged().splitlines() if "resource_tracker" not in line)
    assert f"vllm_accel: The device ran {CASES[case]}" in last, server.tail()
