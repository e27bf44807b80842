"""The README's own command, with no limits and no cache size, so that vLLM profiles memory."""

import json
import os
import re

import pytest

from tests.device.kit.server import ROOT, Limits, Server

pytestmark = [
    pytest.mark.only_on("cuda"),
    pytest.mark.skipif(
        "PYTEST_XDIST_WORKER" in os.environ, reason="it takes the whole card: run it without -n"
    ),
]
MODEL = os.getenv("VLLM_ACCEL_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
DRAFTER = ROOT / "examples" / "smollm2-eagle"


class DefaultServer(Server):
    def __init__(self, device, log):
        super().__init__(device, log, MODEL, DRAFTER, Limits(0, 0, 0, 0, 0))
        kept = ("--host=", "--port=", "--worker-extension-cls=")
        self._command = [
            *self._command[: self._command.index("--speculative-config") + 1],
            json.dumps({"method": "auto", "model": str(DRAFTER)}),
            *(flag for flag in self._command if flag.startswith(kept)),
        ]


def test_it_sizes_its_cache_and_serves_a_crowd_on_the_fast_path(device, log):
    with DefaultServer(device, log).running() as server:
        assert re.search(r"Available KV cache memory: [1-9]", server.logged()), server.tail()
        prompts = [f"Write {count} facts about the sea." for count in range(200)]
        answer = server.post("/v1/completions", prompt=prompts, max_tokens=64, ignore_eos=True)
        assert answer["usage"]["completion_tokens"] == 200 * 64
        report = server.call("accel_report")
        assert report["steps"]["round"]["full"] > 0, report
        assert set(report["fallbacks"]) == {"prefill"}, report
        assert not server.errors(), server.tail()
