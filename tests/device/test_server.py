"""The README's job: SmolLM2 with the example head, through `vllm serve` and HTTP."""

import json
import os
import re
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from tests.device.kit import checks
from tests.device.kit.drafters import TrainedEagle
from tests.device.kit.engine import START_PATIENCE_S
from tests.device.kit.records import Ask, Reply, Round

MODEL = os.getenv("VLLM_ACCEL_TEST_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
HEAD = Path(__file__).parents[2] / "examples" / "smollm2-eagle"
K = 3
QUESTIONS = ("Write a Python function that adds two numbers.", "Explain what a star is.")
# Thirty layers in bf16 stray further than the tiny models' two.
TIE_MARGIN = 0.2


class Server:
    def __init__(self, device, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        speculation = {"method": "eagle", "model": str(HEAD), "num_speculative_tokens": K}
        command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL),
            *("--device", device.kind, "--speculative-config", json.dumps(speculation)),
            *("--host=127.0.0.1", f"--port={port}", "--max-model-len=256", "--max-num-seqs=2"),
            *("--max-num-batched-tokens=64", "--kv-cache-memory-bytes=64M"),
            "--gpu-memory-utilization=0.05",
        ]
        if device.simulated:
            command += ["--kernel-config.enable_jit_warmup=false"]
        # The flag alone must reach the engine's process. The development routes give the report.
        environment = os.environ | device.environment | {"VLLM_SERVER_DEV_MODE": "1"}
        del environment["VLLM_ACCEL_DEVICE"]
        environment["VLLM_LOG_STATS_INTERVAL"] = "1"  # so the metrics are fetched mid-reply too
        self.log = log
        with log.open("w") as output:
            self.process = psutil.Popen(
                command, env=environment, stdout=output, stderr=output, start_new_session=True
            )
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def wait_until_healthy(self):
        deadline = time.monotonic() + START_PATIENCE_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return
            time.sleep(0.5)
        pytest.fail(f"The server did not come up.\n{self.tail()}")

    def tail(self):
        lines = self.log.read_text(errors="replace").splitlines()
        return "\n".join([f"The end of {self.log}:", *(line[:300] for line in lines[-100:])])

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.is_success, f"{response.text}\n{self.tail()}"
        return response.json()

    def chat(self, question, max_tokens):
        answer = self.post(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=max_tokens,
            return_token_ids=True,
        )
        return Reply(Ask(answer["prompt_token_ids"]), answer["choices"][0]["token_ids"])

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


@pytest.fixture(scope="module")
def server(device, log):
    server = Server(device, log)
    try:
        server.wait_until_healthy()
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


def eagerly_accepted(drafter, reply, hidden_states):
    """How many drafts the eager drafter would have had accepted in this reply."""
    tokens, first = reply.sequence, len(reply.ask.prompt) + 1
    rounds = [
        Round(known, tokens[known : known + K], 0, None) for known in range(first, len(tokens))
    ]
    drafts = drafter.draft_logits(tokens, hidden_states, rounds).argmax(-1).tolist()
    index = total = 0
    while index < len(rounds):
        same = [a == b for a, b in zip(drafts[index], rounds[index].drafts, strict=False)]
        accepted = [*same, False].index(False)
        index, total = index + accepted + 1, total + accepted
    return total


@torch.no_grad()
def test_replies_are_transformers_own_with_drafts_accepted(server, device):
    length = 24 if device.simulated else 96
    with ThreadPoolExecutor() as clients:
        replies = list(clients.map(lambda question: server.chat(question, length), QUESTIONS))

    target = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    drafter, expected = TrainedEagle(target, HEAD), 0
    for reply in replies:
        assert len(reply.tokens) >= 12
        output = target(torch.tensor([reply.sequence]), output_hidden_states=True)
        assert not list(checks.text_faults(reply, output.logits[0], TIE_MARGIN))
        expected += eagerly_accepted(drafter, reply, [output.hidden_states[-1][0]])
    accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    # Ties move a few, and the engine also counts drafts beyond a reply's last token.
    assert 0 < 0.8 * expected <= accepted <= 1.2 * expected + K * len(replies)

    (report,) = server.post("/collective_rpc", method="accel_report")["results"]
    assert report["device"] == device.kind
    assert report["steps"]["round"]["full"] >= length / (K + 1), report
    assert set(report["fallbacks"]) == {"prefill"}, report
    assert not any("eager" in modes for modes in report["steps"].values()), report


def test_the_metrics_catch_up_with_the_report(server):
    server.chat(QUESTIONS[0], 6)
    deadline = time.monotonic() + 60
    while True:
        # A step that was scheduled ahead may still run after the reply.
        (report,) = server.post("/collective_rpc", method="accel_report")["results"]
        steps = sum(report["depths"].values())
        if server.metric("vllm_accel:depth_steps_total", depth=str(K)) == steps:
            break
        assert time.monotonic() < deadline, server.tail()
        time.sleep(0.5)

    def ours(series, **labels):
        return server.metric(f"vllm_accel:{series}_total", model_name=MODEL, engine="0", **labels)

    assert ours("steps", role="round", mode="full") == report["steps"]["round"]["full"] > 0
    assert ours("fallbacks", reason="prefill") == ours("steps", role="target") > 0
    assert ours("host_waits") == report["host_waits"]
    assert ours("target_tokens", kind="padding") == report["target_tokens"]["padding"] > 0
    assert ours("target_tokens", kind="real") >= (K + 1) * ours("steps", role="round")


def test_the_log_has_one_start_up_table(server, device):
    log = server.log.read_text(errors="replace")
    assert log.count("vllm_accel: ready") == 1
    assert f"device: {device.kind}:0 (" in log and f"drafter: eagle, depth {K}" in log
    for role in ("target", "draft_prefill", "draft_decode", "round"):
        row = rf" {role} +FULL\w* +[1-9]\d* +1-2 +1-\d+ +\d+ MiB +[\d.]+ s"
        assert re.search(row, log), server.tail()
    assert "no downgrades" in log


def test_sigterm_ends_every_process_cleanly(server):
    served = len(server.log.read_text(errors="replace"))
    children = server.process.children(recursive=True)
    server.process.terminate()
    assert server.process.wait(120) == 0, server.tail()
    _, alive = psutil.wait_procs(children, timeout=30)
    assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
    farewell = server.log.read_text(errors="replace")[served:]
    if hasattr(torch.accelerator, "empty_host_cache"):  # or vLLM's own shutdown trips
        assert "Traceback" not in farewell, farewell
